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
  const step = (/** @type {number} */ by) => () => {
    row.input.selectedIndex = (row.input.selectedIndex + by + scenes.length) % scenes.length;
    draw();
  };
  const buttons = [button("Previous", step(-1)), button("Next", step(1))];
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
 * @param {{heading: Heading, columns: string[], descending: boolean, failed: string,
 *   failures: [number, string, string][],
 *   rows: {cells: [number, number, string, string], scene: Scene}[]}} scene
 */
function reportView({ heading, columns, descending, rows, failed, failures }) {
  const line = (/** @type {(Node | string)[]} */ cells, tag = "td") =>
    make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const figure = formatter(rows.map(({ cells }) => cells[1]));
  const groups = rows.map(({ cells, scene }) => {
    const opener = make("button", { "aria-expanded": "false" }, `${cells[0]}`);
    const shown = line([opener, figure(cells[1]), cells[2], cells[3]]);
    const body = make("td", { colspan: columns.length });
    shown.onclick = () => {
      opener.ariaExpanded = `${!body.firstChild}`;
      body.replaceChildren(...(body.firstChild ? [] : [view(scene, { Units: "words" })]));
    };
    return { cells, node: make("tbody", {}, shown, make("tr", {}, body)) };
  });
  const sorters = columns.map((name, k) =>
    button(name, () => sort(k, titles[k].ariaSort === "ascending")),
  );
  const head = line(sorters, "th");
  const titles = [...head.children];
  const table = make("table", { class: "report" }, make("thead", {}, head));

  /** @param {number} k A column. @param {boolean} isDescending */
  function sort(k, isDescending) {
    const sign = isDescending ? -1 : 1;
    for (const title of titles) title.ariaSort = null;
    titles[k].ariaSort = isDescending ? "descending" : "ascending";
    groups.sort(({ cells: a }, { cells: b }) => sign * (Number(a[k] > b[k]) - Number(a[k] < b[k])));
    table.append(...groups.map((group) => group.node));
  }
  sort(1, descending);

  const errors = make(
    "table",
    { class: "failures", "aria-label": "Failures" },
    make("caption", {}, failed),
    line(["row", "input", "error"], "th"),
    ...failures.map((cells) => line(cells.map(String))),
  );
  return box("", header(heading), table, failures.length ? errors : "");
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
