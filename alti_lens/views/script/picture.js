// Draws a figure's panels, which share one selection. A click selects until Esc or another click.
// While nothing is selected, hovering previews a selection.

/**
 * @typedef {{source: number, target: number, rest: number, matrix: [number, boolean],
 *   layers: [number, boolean][], says: string, averages: boolean, sink: boolean}} Link
 * @typedef {{question?: string, answer?: string, prompt?: string, unit?: string,
 *   explanation?: string, given?: Record<string, string>}} Heading
 * @typedef {{panel: number, anchor: number, end: number}} Choice
 */

/** @param {Heading} heading */
function header({ question, answer, prompt, unit, explanation, given }, caption = "") {
  if (!question) return "";
  const facts = [unit && `Unit: ${unit}`, caption].filter(Boolean).join(" · ");
  const quote = prompt ? make("blockquote", { dir: "auto" }, prompt) : "";
  return make(
    "header",
    {},
    make("h2", {}, question),
    make("p", {}, answer ?? ""),
    quote,
    factList(given ?? {}),
    explanation ? box("explanation", explanation) : "",
    box("note", facts),
  );
}

/**
 * @param {{heading: Heading, panels: any[], matrices: Packed[], links: Link[], caption: string,
 *   cut: boolean}} scene
 * @param {Settings} settings
 */
function pictureView(scene, settings) {
  const { links } = scene;
  const matrices = scene.matrices.map(unpack);
  const hasText = scene.panels.some(
    (one) => one.kind === "text" && new Set(one.words).size < one.words.length,
  );
  const units = menu("Units", ["tokens", "words"], settings, draw);
  const flow = links.find((link) => link.source === link.target);
  const direction = menu("Show", ["what it is made of", "where it goes"], settings, draw);
  const layers = range(flow?.layers.length ?? 0).map(String);
  const span = [
    menu("From layer", layers, settings, draw),
    menu("To layer", layers, settings, draw, layers.length - 1),
  ];
  const controls = [
    ...(hasText ? [units] : []),
    ...(flow ? [direction] : []),
    ...(layers.length ? span : []),
  ];

  /** @type {Context} */
  const context = {
    unit: scene.heading.unit ?? "",
    settings,
    byWord: () => hasText && units.input.selectedIndex === 1,
  };
  /** @type {Record<string, (panel: any, context: Context) => Panel>} */
  const kinds = {
    text: textPanel,
    map: mapPanel,
    bars: barsPanel,
    diagram: diagramPanel,
    network: networkPanel,
    scatter: scatterPanel,
  };
  const panels = scene.panels.map((panel) => kinds[panel.kind](panel, context));
  const states = panels.map(() => box("state"));
  const status = make("div", { class: "status", role: "status" });
  /** @type {Choice | null} */
  let selected = null;
  /** @type {Choice | null} */
  let hovered = null;

  /** @param {Choice} choice */
  function cellsOf({ panel, anchor, end }) {
    const { group = (k) => [k], order, cells = [] } = panels[panel];
    const places = order?.() ?? range(cells.length);
    const [a, b] = [anchor, end].map((k) => places.indexOf(k)).sort((i, j) => i - j);
    return [...new Set(places.slice(a, b + 1).flatMap(group))];
  }

  /** Return the values that a link's target shows for some cells, and their description. */
  function through(/** @type {Link} */ link, /** @type {number[]} */ chosen) {
    const isReversed = link === flow && direction.input.selectedIndex === 1;
    const weights = new Float64Array(panels[link.source].cells?.length ?? 0);
    for (const k of chosen) weights[k] = link.averages && !isReversed ? 1 / chosen.length : 1;
    const [from, to] = span.map(({ input }) => input.selectedIndex).sort((a, b) => a - b);
    const isWindow = link.layers.length > 0 && to - from + 1 < link.layers.length;
    const steps = isWindow ? link.layers.slice(from, to + 1) : [link.matrix];
    const ordered = isReversed ? steps : [...steps].reverse();
    const values = ordered.reduce(
      (u, [k, turned]) => times(u, matrices[k], turned !== isReversed),
      weights,
    );
    const rest = [...(link.sink ? [values[0]] : []), 1 - total(values)];
    if (link.sink && !isReversed) values[0] = 0;
    const name = panels[link.source].name?.(chosen) ?? "";
    const says = (isReversed ? "The share of {} in each token" : link.says).replace(
      "{}",
      () => name,
    );
    return {
      values,
      rest: isReversed ? null : rest,
      says: isWindow ? `${says}, in layers ${from} to ${to}` : says,
    };
  }

  function draw() {
    const isChanged =
      flow &&
      (direction.input.selectedIndex ||
        span[0].input.selectedIndex > 0 ||
        span[1].input.selectedIndex < layers.length - 1);
    // A range of layers or a direction needs a token. Without a selection, use the last token.
    const last = flow && isChanged ? (panels[flow.source].cells?.length ?? 0) - 1 : -1;
    const choice =
      selected ??
      hovered ??
      (flow && last >= 0 ? { panel: flow.source, anchor: last, end: last } : null);
    const chosen = choice ? cellsOf(choice) : [];
    /** @type {Vector[]} */
    const values = scene.panels.map((panel) => panel.values);
    for (const state of states) state.textContent = "";
    for (const link of links.filter((one) => one.source === choice?.panel)) {
      const found = through(link, chosen);
      [values[link.target], states[link.target].textContent] = [found.values, found.says];
      if (link.rest >= 0 && found.rest) {
        values[link.rest] = found.rest.slice(0, values[link.rest].length);
        states[link.rest].textContent = found.says;
      }
    }
    for (const [k, panel] of panels.entries()) {
      const own = new Set(k === choice?.panel ? chosen : []);
      for (const [j, cell] of (panel.cells ?? []).entries())
        cell.classList.toggle("chosen", own.has(j));
      panel.paint?.(values[k], [...own]);
    }
    const name = selected && panels[selected.panel].name?.(chosen);
    status.textContent = name
      ? `Selected: ${name}. Esc clears it.`
      : "Click to select, or use Tab and the arrow keys. Shift extends.";
  }

  /** @param {number} panel @param {number} cell @param {boolean} extend */
  function select(panel, cell, extend) {
    const anchor = extend && selected?.panel === panel ? selected.anchor : cell;
    [selected, hovered] = [cell < 0 ? null : { panel, anchor, end: cell }, null];
    draw();
  }

  /** @param {number} index */
  function listen(index) {
    const { area, cells = [], across = 10, group = (k) => [k], order } = panels[index];
    if (!area) return;
    const at = (/** @type {Event} */ event) =>
      cells.findIndex((cell) => cell.contains(/** @type {Node} */ (event.target)));
    let [isDragging, pressed] = [false, [0, 0]];
    area.tabIndex = 0;
    area.classList.add("selectable");
    area.onmousedown = (event) => {
      if (at(event) < 0) return;
      const isSame =
        selected?.panel === index && selected.anchor === at(event) && selected.end === at(event);
      [isDragging, pressed] = [!isSame, [event.clientX, event.clientY]];
      select(index, isSame ? -1 : at(event), event.shiftKey);
    };
    area.onmouseover = (event) => {
      isDragging &&= event.buttons === 1;
      if (at(event) < 0) return;
      // Cells may shift under a pointer that rests, and that is no drag.
      const hasMoved = Math.hypot(event.clientX - pressed[0], event.clientY - pressed[1]) > 2;
      if (isDragging && hasMoved) select(index, at(event), true);
      else if (!selected) {
        hovered = { panel: index, anchor: at(event), end: at(event) };
        draw();
      }
    };
    area.onmouseleave = () => {
      if (!hovered) return;
      hovered = null;
      draw();
    };
    area.onkeydown = (event) => {
      const places = order?.() ?? range(cells.length);
      const own =
        selected?.panel === index ? group(selected.end).map((k) => places.indexOf(k)) : [-1];
      const [back, on] =
        area.dir === "rtl" ? ["ArrowRight", "ArrowLeft"] : ["ArrowLeft", "ArrowRight"];
      /** @type {Record<string, number>} */
      const moves = {
        [back]: own[0] - 1,
        [on]: own[own.length - 1] + 1,
        Home: 0,
        End: cells.length,
      };
      Object.assign(moves, {
        ArrowUp: own[0] - across,
        ArrowDown: own[0] < 0 ? 0 : own[0] + across,
      });
      if (!(event.key in moves)) return;
      const cell = places[Math.max(0, Math.min(cells.length - 1, moves[event.key]))];
      select(index, cell, event.shiftKey);
      cells[cell].scrollIntoView({ block: "nearest" });
      event.preventDefault();
      event.stopPropagation();
    };
  }

  for (const index of new Set(links.map((link) => link.source))) listen(index);
  const sections = scene.panels.map((panel, k) =>
    make(
      "section",
      {
        class:
          panel.kind === "bars" &&
          largest(panel.labels.map((/** @type {string} */ s) => s.length)) < 40
            ? "narrow"
            : panel.kind,
      },
      make("h3", {}, panel.title),
      box("about", box("note", panel.note), states[k]),
      panels[k].node,
    ),
  );
  const cut = scene.cut
    ? "This input is too long for a page to hold every matrix, so some selections are not offered. The result has all."
    : "";
  const node = box(
    "picture",
    header(scene.heading, scene.caption),
    box("controls", ...controls.map((one) => one.node), links.length ? status : ""),
    box("panels", ...sections),
    box("note", cut),
  );
  node.tabIndex = -1;
  node.onkeydown = (event) => {
    if (event.key !== "Escape" || !selected) return;
    select(-1, -1, false);
    event.stopPropagation();
  };
  draw();
  return node;
}
