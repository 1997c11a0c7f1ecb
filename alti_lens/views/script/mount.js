// Views of several results, and the way onto the page.

/** @typedef {{kind: string, caption?: string}} Scene */

/** @param {{scenes: Scene[], count: number}} scene */
function batchView({ scenes, count }) {
  const row = menu("Row", range(scenes.length).map(String), draw);
  const body = box("item");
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
    body.replaceChildren(...view(scenes[row.input.selectedIndex]));
  }
  draw();
  const left =
    count > scenes.length
      ? `This page keeps the first ${scenes.length} of ${count}.`
      : `of ${count}`;
  return [box("row", ...buttons, row.node, left), body];
}

/**
 * @param {{title: string, columns: string[],
 *   rows: {cells: (string | number)[], scene: Scene | null}[]}} scene
 */
function reportView({ title, columns, rows }) {
  const groups = rows.map(({ cells, scene }) => {
    const button = make("button", { "aria-expanded": "false" }, `${cells[0]}`);
    const rest = cells.slice(1).map((cell) => (typeof cell === "number" ? figure(cell) : cell));
    const line = make("tr", {}, ...[button, ...rest].map((cell) => make("td", {}, cell)));
    const body = make("td", { colspan: columns.length });
    line.onclick = () => {
      button.ariaExpanded = `${!body.firstChild}`;
      body.replaceChildren(...(body.firstChild || !scene ? [] : view(scene)));
    };
    return { cells, node: make("tbody", {}, line, make("tr", {}, body)) };
  });
  const headers = columns.map((name, k) => {
    const header = make("th", {}, make("button", {}, name));
    header.onclick = () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      groups.sort(
        ({ cells: a }, { cells: b }) => sign * (Number(a[k] > b[k]) - Number(a[k] < b[k])),
      );
      table.append(...groups.map((group) => group.node));
    };
    return header;
  });
  const head = make("thead", {}, make("tr", {}, ...headers));
  /** @type {HTMLElement} */
  const table = make("table", { class: "report" }, head, ...groups.map((group) => group.node));
  return [box("title", title), table];
}

/** @param {Scene} scene @returns {Node[]} */
function view(scene) {
  /** @type {Record<string, Function>} */
  const views = {
    flowView,
    logitView,
    answerView,
    stripsView,
    routesView,
    compareView,
    batchView,
    reportView,
  };
  return [...views[`${scene.kind}View`](scene), box("note", scene.caption ?? "")];
}

// A shadow root hides the still picture, and keeps the page's styles and typesetter out.
for (const data of document.querySelectorAll("script.alti-lens-scene")) {
  const host = data.parentElement;
  if (host && !host.shadowRoot) {
    const { style, scene } = JSON.parse(data.textContent ?? "");
    const content = box("view", ...view(scene));
    host.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys
    host.attachShadow({ mode: "open" }).append(make("style", {}, style), content);
  }
}
