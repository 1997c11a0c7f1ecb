// Draws a figure's panels, which share one selection. A click selects until Esc or another click.
// While nothing is selected, hovering previews a selection.

/**
 * @typedef {{source: number, target: number, matrix: [number, boolean], says: string,
 *   averages: boolean, sums: boolean, others: [string, number[]][], layers: [number, boolean][],
 *   sink: boolean, remainder: [string, number] | null}} Link
 * @typedef {{question?: string, answer?: string, unit?: string, explanation?: string,
 *   given?: Record<string, string>}} Heading
 * @typedef {{panel: number, anchor: number, end: number}} Choice
 */

const PHONE = 700; // On a narrower screen, the panels stand one below another.

/** @param {Heading} heading */
function header({ question, answer, unit, explanation, given }, caption = "") {
  if (!question) return "";
  const facts = [unit && `Unit: ${unit}`, caption].filter(Boolean).join(" · ");
  return make(
    "header",
    {},
    make("h2", {}, question),
    make("p", {}, answer ?? ""),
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

  /** Return what the panel with this index needs. @param {number} index @returns {Context} */
  function contextOf(index) {
    const panel = scene.panels[index];
    const isSelectable = panel.kind !== "bars" || links.some((link) => link.source === index);
    const states = [panel, ...links.filter((link) => link.target === index)];
    const spare = (/** @type {boolean} */ isCut) =>
      largest(
        states.map(({ others, sums, sink, remainder }) => {
          const named = others.length + (sink ? 1 : 0) + (remainder ? 1 : 0);
          return sums ? named + (isCut ? 2 : 1) : named;
        }),
      );
    return {
      unit: scene.heading.unit ?? "",
      settings,
      byWord: () => hasText && units.input.selectedIndex === 1,
      pick: isSelectable ? (cell, tapped) => toggle(index, cell, false, tapped) : undefined,
      spare,
    };
  }
  /** @type {Record<string, (panel: any, context: Context) => Panel>} */
  const kinds = {
    text: textPanel,
    map: mapPanel,
    bars: barsPanel,
    diagram: diagramPanel,
    network: networkPanel,
    scatter: scatterPanel,
  };
  const panels = scene.panels.map((panel, k) => kinds[panel.kind](panel, contextOf(k)));
  const states = panels.map(() => box("state"));
  const status = make("div", { class: "status", role: "status" });
  const overlay = sheet();
  let selected = recall();
  /** @type {Choice | null} */
  let hovered = null;

  /** Return the selection that was made in another row of a batch, if this row has its cells. */
  function recall() {
    const [title, anchor, end] = JSON.parse(settings.Selection ?? "[]");
    const panel = scene.panels.findIndex((one) => one.title === title);
    const fits = Math.max(anchor, end) < scene.panels[panel]?.values.length;
    return fits ? /** @type {Choice} */ ({ panel, anchor, end }) : null;
  }

  /** @param {Choice} choice */
  function cellsOf({ panel, anchor, end }) {
    const { group = (k) => [k] } = panels[panel];
    return [...new Set(range(Math.abs(end - anchor) + 1, Math.min(anchor, end)).flatMap(group))];
  }

  /**
   * Return what a link's target shows for some cells, and a description of that.
   * @param {Link} link @param {number[]} chosen @returns {[Omit<Shown, "chosen">, string]}
   */
  function through(link, chosen) {
    const isReversed = link === flow && direction.input.selectedIndex === 1;
    const { values: cells, starts = [] } = scene.panels[link.source];
    // A mean is over tokens, and an image is one cell of many tokens.
    const size = (/** @type {number} */ k) => starts[k + 1] - starts[k] || 1;
    const [weights, count] = [new Float64Array(cells.length), total(chosen.map(size))];
    for (const k of chosen) weights[k] = link.averages && !isReversed ? size(k) / count : 1;
    // The sink's share belongs to no word, so it counts only if it is selected alone.
    if (isReversed && link.sink && chosen.length > 1) weights[0] = 0;
    const [from, to] = span.map(({ input }) => input.selectedIndex).sort((a, b) => a - b);
    const isWindow = link.layers.length > 0 && to - from + 1 < link.layers.length;
    const steps = isWindow ? link.layers.slice(from, to + 1) : [link.matrix];
    const ordered = isReversed ? steps : [...steps].reverse();
    const values = ordered.reduce(
      (u, [k, turned]) => times(u, matrices[k], turned !== isReversed),
      weights,
    );
    const name = panels[link.source].name?.(chosen) ?? "";
    const within = isWindow ? `, in layers ${from} to ${to}` : "";
    if (isReversed) {
      const says = `The share of ${link.sink && weights[0] ? "the sink" : name} in each token`;
      return [{ values, others: [], sums: false, mean: true }, says + within];
    }
    /** @type {Terms} */
    const others = link.others.map(([label, parts]) => [
      label,
      total(parts.map((part, k) => part * weights[k])),
    ]);
    if (link.remainder) others.push([link.remainder[0], link.remainder[1] - total(values)]);
    if (link.sink) {
      others.unshift(["the sink", values[0]]);
      values[0] = 0;
    }
    return [{ values, others, sums: link.sums }, link.says.replace("{}", () => name) + within];
  }

  /** Return the cells to draw for. A window of layers or a direction needs some: the last token. */
  function currentChoice() {
    const [from, to] = span.map(({ input }) => input.selectedIndex);
    const isChanged = direction.input.selectedIndex > 0 || from > 0 || to < layers.length - 1;
    if (selected || hovered || !flow || !isChanged) return selected ?? hovered;
    const last = scene.panels[flow.source].values.length - 1;
    return { panel: flow.source, anchor: last, end: last };
  }

  /** @param {Element} [tapped] */
  function draw(tapped) {
    const choice = currentChoice();
    const chosen = choice ? cellsOf(choice) : [];
    const active = links.filter((link) => link.source === choice?.panel);
    for (const [k, panel] of panels.entries()) {
      const link = active.find((one) => one.target === k);
      const { values, others, sums } = scene.panels[k];
      const [shown, says] = link ? through(link, chosen) : [{ values, others, sums }, ""];
      const own = new Set(k === choice?.panel ? chosen : []);
      for (const [j, cell] of (panel.cells ?? []).entries())
        cell.classList.toggle("chosen", own.has(j));
      panel.paint?.({ ...shown, chosen: [...own] });
      states[k].textContent = says;
    }
    status.textContent = "Click to select, or use Tab and the arrow keys. Shift extends.";
    if (!selected) return overlay.show([]);
    const { name, cells } = panels[selected.panel];
    // A cell that changes no panel shows its own number, for a phone has no tooltips.
    const isLone = !active.length && selected.anchor === selected.end;
    const selection = `Selected: ${(isLone && cells?.[selected.end].title) || name?.(chosen)}.`;
    status.textContent = `${selection} Esc clears it.`;
    overlay.show(window.innerWidth < PHONE ? summary(selection, active) : [], tapped);
  }

  /** Return copies of what a selection has changed, with any image first. */
  function summary(/** @type {string} */ selection, /** @type {Link[]} */ active) {
    const isImage = (/** @type {Link} */ link) => Boolean(scene.panels[link.target].picture);
    const shown = [...active.filter(isImage), ...active.filter((link) => !isImage(link))];
    const copies = shown.flatMap(({ target }) => [
      make("h4", {}, `${scene.panels[target].title}: ${states[target].textContent}`),
      panels[target].summary?.cloneNode(true) ?? "",
    ]);
    const clear = button("Clear", () => select(-1, -1, false), { class: "more" });
    return [
      box("controls", clear, selection),
      make("div", { inert: "", "aria-hidden": "true" }, ...copies),
    ];
  }

  /** @param {number} panel @param {number} cell @param {boolean} extend @param {Element} [tapped] */
  function select(panel, cell, extend, tapped) {
    const anchor = extend && selected?.panel === panel ? selected.anchor : cell;
    [selected, hovered] = [cell < 0 ? null : { panel, anchor, end: cell }, null];
    settings.Selection = JSON.stringify(selected ? [scene.panels[panel].title, anchor, cell] : []);
    draw(tapped);
  }

  /** Select a cell, or clear it if it is the selection. @type {typeof select} */
  function toggle(panel, cell, extend, tapped) {
    const { group = (k) => [k] } = panels[panel];
    const ends = selected?.panel === panel ? [selected.anchor, selected.end] : [-1];
    const isSame = ends.every((k) => group(cell).includes(k));
    select(panel, isSame ? -1 : cell, extend, tapped);
  }

  /** @param {number} index */
  function listen(index) {
    const { area, cells = [], across = 10, group = (k) => [k] } = panels[index];
    if (!area) return;
    const at = (/** @type {Event} */ event) =>
      cells.findIndex((cell) => cell.contains(/** @type {Node} */ (event.target)));
    let isDragging = false;
    area.tabIndex = 0;
    area.classList.add("selectable");
    area.onmousedown = (event) => {
      if (at(event) < 0) return;
      toggle(index, at(event), event.shiftKey, cells[at(event)]);
      isDragging = selected !== null;
    };
    area.onmouseover = (event) => {
      isDragging &&= event.buttons === 1;
      if (at(event) < 0) return;
      if (isDragging) select(index, at(event), true);
      else if (!selected && links.some((link) => link.source === index)) {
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
      const own = selected?.panel === index ? group(selected.end) : [-1];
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
      const cell = Math.max(0, Math.min(cells.length - 1, moves[event.key]));
      cells[cell].scrollIntoView({ block: "nearest" });
      select(index, cell, event.shiftKey, cells[cell]);
      event.preventDefault();
      event.stopPropagation();
    };
  }

  for (const index of panels.keys()) listen(index);
  const sections = scene.panels.map((panel, k) =>
    make(
      "section",
      {
        class:
          panel.kind === "bars" &&
          largest(panel.labels.map((/** @type {string} */ s) => s.length)) < 48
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
    box(
      "controls",
      ...controls.map((one) => one.node),
      panels.some((one) => one.area) ? status : "",
    ),
    box("panels", ...sections),
    box("note", cut),
    overlay.node,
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
