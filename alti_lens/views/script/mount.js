// Draws batches and reports, and mounts each scene on the page.

/** @typedef {{kind: string}} Scene */

/** @param {{scenes: Scene[], names: string[], count: number}} scene @param {Settings} settings */
function batchView({ scenes, names, count }, settings) {
  const row = menu(
    "Row",
    names.map((name, k) => `${k}: ${name}`),
    {},
    draw,
  );
  const body = box("");
  const buttons = ["Previous", "Next"].map((label, k) => {
    const button = make("button", {}, label);
    button.onclick = () => {
      row.input.selectedIndex =
        (row.input.selectedIndex + (k ? 1 : scenes.length - 1)) % scenes.length;
      draw();
    };
    return button;
  });
  function draw() {
    body.replaceChildren(view(scenes[row.input.selectedIndex], settings));
  }
  draw();
  const size =
    count > scenes.length
      ? `This page keeps the first ${scenes.length} of ${count}.`
      : `of ${count}`;
  return box("", box("controls", ...buttons, row.node, size), body);
}

/**
 * @param {{heading: Heading, columns: string[], failures: string[],
 *   rows: {cells: [number, number, string, string], scene: Scene}[]}} scene
 * @param {Settings} settings
 */
function reportView({ heading, columns, rows, failures }, settings) {
  settings.Units = "words";
  const figure = formatter(rows.map(({ cells }) => cells[1]));
  const groups = rows.map(({ cells, scene }) => {
    const button = make("button", { "aria-expanded": "false" }, `${cells[0]}`);
    const shown = [button, figure(cells[1]), cells[2], cells[3]];
    const line = make("tr", {}, ...shown.map((cell) => make("td", {}, cell)));
    const body = make("td", { colspan: columns.length });
    line.onclick = () => {
      button.ariaExpanded = `${!body.firstChild}`;
      body.replaceChildren(...(body.firstChild ? [] : [view(scene, settings)]));
    };
    return { cells, node: make("tbody", {}, line, make("tr", {}, body)) };
  });
  const headers = columns.map((name, k) => {
    const title = make("th", {}, make("button", {}, name));
    title.onclick = () => {
      const sign = title.ariaSort === "ascending" ? -1 : 1;
      for (const other of headers) other.ariaSort = null;
      title.ariaSort = sign > 0 ? "ascending" : "descending";
      groups.sort(
        ({ cells: a }, { cells: b }) => sign * (Number(a[k] > b[k]) - Number(a[k] < b[k])),
      );
      table.append(...groups.map((group) => group.node));
    };
    return title;
  });
  const head = make("thead", {}, make("tr", {}, ...headers));
  /** @type {HTMLElement} */
  const table = make("table", { class: "report" }, head, ...groups.map((group) => group.node));
  return box(
    "",
    header(heading),
    table,
    ...failures.map((line) => make("p", { class: "note" }, line)),
  );
}

/** @param {Scene} scene @param {Settings} settings @returns {Node} */
function view(scene, settings) {
  /** @type {Record<string, Function>} */
  const views = { picture: pictureView, batch: batchView, report: reportView };
  return views[scene.kind](scene, settings);
}

// A shadow root hides the static figure, and keeps the page's styles and typesetter out.
for (const data of document.querySelectorAll("script.alti-lens-scene")) {
  const host = data.parentElement;
  if (host && !host.shadowRoot) {
    const { style, scene } = JSON.parse(data.textContent ?? "");
    const content = box("view", view(scene, {}));
    host.dataset.lmSuppressShortcuts = "true"; // Otherwise JupyterLab takes the arrow keys.
    host.attachShadow({ mode: "open" }).append(make("style", {}, style), content);
  }
}
