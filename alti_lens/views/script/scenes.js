// One view for each kind of result. views/scenes.py makes their data.

const HINT = "Point, click or drag; or use the arrow keys, with Shift for a span. Esc lets go.";

/**
 * @param {{text: Passage, whole: Packed, layers: Packed[], windows: boolean, bos: boolean,
 *   signed: boolean, pos: number}} scene
 */
function flowView(scene) {
  const [whole, layers] = [unpack(scene.whole), scene.layers.map(unpack)];
  const [size, names] = [whole.rows, range(layers.length).map(String)];
  const way = menu("Show", ["its sources", "where it goes"], draw);
  const from = menu("From layer", names, () => order(from, to));
  const one = menu("Layer", ["all", ...names], draw); // Where matrices cannot be multiplied.
  const to = menu("To layer", names, () => order(to, from), layers.length - 1);
  const [words, bos] = [toggle("Words", false, draw), toggle("BOS", true, draw)];
  const text = textView("Input", scene.text, () => words.input.checked, draw);
  const [top, note] = [bars("Largest"), box("note")];

  /** @param {ReturnType<typeof menu>} moved @param {ReturnType<typeof menu>} other */
  function order(moved, other) {
    if (from.input.selectedIndex > to.input.selectedIndex) {
      other.input.selectedIndex = moved.input.selectedIndex;
    }
    draw();
  }

  function draw() {
    const [first, last] = scene.windows
      ? [from.input.selectedIndex, to.input.selectedIndex]
      : [Math.max(0, one.input.selectedIndex - 1), (one.input.selectedIndex || layers.length) - 1];
    const chain = layers.slice(first, last + 1);
    const used = chain.length === layers.length ? [whole] : chain;
    /** @param {Vector} sources */
    const onward = (sources) => used.reduce((u, matrix) => ofColumns(matrix, u), sources);
    const out = !bos.input.checked;
    const chosen = text.chosen([scene.pos]).filter((k) => k || !out);
    const lost = out ? onward(marks(size, [0])) : marks(size, []);
    /** @param {Vector} u */
    const rescaled = (u) => Array.from(u, (value, k) => (lost[k] < 1 ? value / (1 - lost[k]) : 0));
    const goes = way.input.selectedIndex === 1;
    const values = goes
      ? rescaled(onward(marks(size, chosen)))
      : used.reduceRight(
          (u, matrix) => ofRows(matrix, u),
          /** @type {Vector} */ (rescaled(marks(size, chosen, 1 / chosen.length))),
        );
    const what = `'${text.spell(chosen)}'`;
    text.title.textContent = goes ? `ALTI: who draws on ${what}` : `ALTI: what ${what} draws on`;
    note.textContent = omissions(used);
    const rows = text.paint(values, { signed: scene.signed, mean: goes, own: chosen, out });
    const isBound =
      note.textContent && !scene.signed && (used.length > 1 || out || chosen.length > 1);
    top.show(rows, scene.signed, isBound ? "≥ " : "");
  }
  draw();
  const controls = [
    way,
    ...(!layers.length ? [] : scene.windows ? [from, to] : [one]),
    words,
    ...(scene.bos ? [bos] : []),
  ];
  return [
    box("row", ...controls.map((control) => control.node)),
    text.node,
    top.node,
    note,
    box("note", HINT),
  ];
}

/**
 * @param {{text: Passage, title: string, scores: number[], routed: Packed, direct: Packed,
 *   labels: string[], heads: number[], terms: [string, number][], advice: string}} scene
 */
function logitView(scene) {
  const [routed, direct] = [unpack(scene.routed), unpack(scene.direct)];
  const words = toggle("Words", false, draw);
  const text = textView(
    "Input",
    scene.text,
    () => words.input.checked,
    () => only(heads),
  );
  const heads = headMap("Heads, direct", routed.rows, scene.labels, () => only(text));
  const [top, layers, terms] = ["Largest", "Layers, routed", "The whole"].map(bars);
  const note = box("note");
  terms.show(scene.terms);

  /** @param {{clear: () => void}} other */
  function only(other) {
    other.clear();
    draw();
  }

  function draw() {
    const [tokens, chosen] = [text.chosen(), heads.chosen()];
    const names = chosen.map((k) => scene.labels[k]).join(", ");
    const values = names ? ofRows(direct, marks(direct.rows, chosen)) : scene.scores;
    top.show(text.paint(values, { signed: true }));
    const weights = marks(direct.columns, tokens.length ? tokens : range(direct.columns));
    heads.paint(tokens.length ? ofColumns(direct, weights) : scene.heads);
    layers.show(Array.from(ofColumns(routed, weights), (value, k) => [`layer ${k}`, value]));
    const part = `'${text.spell(tokens)}' gives ${figure(total(tokens.map((k) => scene.scores[k])))}`;
    text.title.textContent = names
      ? `The sources of ${names}`
      : tokens.length
        ? part
        : "Each token's part";
    note.textContent = omissions([routed, direct]);
  }
  draw();
  const panels = box("row", top.node, heads.node, layers.node, terms.node);
  return [
    box("title", scene.title),
    words.node,
    text.node,
    panels,
    box("note", scene.advice),
    note,
    box("note", HINT),
  ];
}

/**
 * ALTI+ and citations. Shares are averaged over the answer, and a citation's parts add.
 * @param {{title: string, source: Passage, answer: Passage, matrix: Packed, along: number[],
 *   adds: boolean, signed: boolean, scored: number[], statements: [string, number][]}} scene
 */
function answerView(scene) {
  const [matrix, { adds, signed }] = [unpack(scene.matrix), scene];
  const words = toggle("Words", true, draw);
  const byWord = () => words.input.checked;
  const answer = textView("Answer", scene.answer, byWord, () => only(source));
  const source = textView("Source", scene.source, byWord, () => only(answer));
  const [top, support] = ["Largest", "Support"].map(bars);
  support.show(scene.statements);

  /** @param {{clear: () => void}} other */
  function only(other) {
    other.clear();
    draw();
  }

  function draw() {
    const [said, cited] = [answer.chosen(), source.chosen()];
    const rows = said.length ? said : scene.scored;
    const weights = marks(matrix.rows, rows, adds ? 1 : 1 / rows.length);
    top.show(source.paint(ofRows(matrix, weights), { signed }), signed);
    const along = cited.length ? ofColumns(matrix, marks(matrix.columns, cited)) : scene.along;
    answer.paint(along, { signed, mean: !adds, top: signed || cited.length ? 0 : 1 });
    source.title.textContent = `The sources of ${said.length ? `'${answer.spell(said)}'` : "the answer"}`;
    answer.title.textContent = `The answer, by its part from ${cited.length ? `'${source.spell(cited)}'` : "the source"}`;
  }
  draw();
  const panels = box("row", top.node, scene.statements.length ? support.node : "");
  const notes = [omissions([matrix]), HINT].map((line) => box("note", line));
  return [box("title", scene.title), words.node, answer.node, source.node, panels, ...notes];
}

/**
 * @param {{words: boolean, strips: {title: string, text: Passage, values: number[],
 *   signed: boolean, mean: boolean, top: number}[]}} scene
 */
function stripsView(scene) {
  const words = toggle("Words", scene.words, draw);
  const texts = scene.strips.map((one) =>
    textView(one.title, one.text, () => words.input.checked, draw),
  );
  const [top, note] = [bars("Largest"), box("note")];

  function draw() {
    note.textContent = HINT;
    for (const [k, strip] of scene.strips.entries()) {
      const [rows, chosen] = [texts[k].paint(strip.values, strip), texts[k].chosen()];
      if (k === 0) top.show(rows, strip.signed);
      const sum = total(chosen.map((j) => strip.values[j])) / (strip.mean ? chosen.length : 1);
      if (chosen.length) note.textContent = `'${texts[k].spell(chosen)}': ${figure(sum)}`;
    }
  }
  draw();
  return [words.node, ...texts.map((text) => text.node), note, top.node];
}
