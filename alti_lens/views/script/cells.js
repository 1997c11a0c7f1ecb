// Panels of cells that can be selected: maps and lists. Running text is in text.js.

/**
 * What a panel shows now: its cells' values, any rows that its list has besides, whether all these
 * make up a sum, whether a word has its tokens' mean, and which cells are selected.
 * @typedef {{values: Vector, others: Terms, sums: boolean, mean?: boolean, chosen: number[]}} Shown
 * What a panel needs from its page. `spare` counts the most rows that ever follow its list's entries.
 * @typedef {{unit: string, settings: Settings, byWord: () => boolean,
 *   pick?: (cell: number, tapped: Element) => void, spare: (isCut: boolean) => number}} Context
 * What a page needs from a panel. `group` gives the cells that are selected with one, and `summary`
 * is what a phone shows of the panel when a selection has changed it.
 * @typedef {{node: HTMLElement, area?: HTMLElement, cells?: HTMLElement[], across?: number,
 *   group?: (k: number) => number[], name?: (chosen: number[]) => string, summary?: HTMLElement,
 *   paint?: (shown: Shown) => void}} Panel
 */

/**
 * @param {{title: string, rows: string[], columns: string[], labels: string[], axes: string[],
 *   values: (number | null)[], signed: boolean, numbers: boolean, picture: string | null,
 *   aspect: number, listed: boolean}} map
 * @param {Context} context @returns {Panel}
 */
function mapPanel(map, context) {
  const across = map.columns.length;
  const cells = map.labels.map((label) => make("span", { "data-name": label }));
  const area = make("div", { class: "map", role: "group", "aria-label": map.title });
  if (map.picture) {
    area.classList.add("photo");
    area.style.gridTemplateColumns = `repeat(${across}, 1fr)`;
    const image = make("img", { src: map.picture, alt: map.title });
    image.style.aspectRatio = `${map.aspect}`;
    area.append(image, box("over", ...cells));
  } else {
    const isTurned = map.columns.some((label) => label.length > 2);
    const step = Math.ceil(across / (isTurned ? 40 : 16));
    const width = map.numbers ? "minmax(0, 3.4em)" : "minmax(0, 1.45em)";
    area.style.gridTemplateColumns = `auto repeat(${across}, ${width})`;
    area.classList.toggle("tall", map.rows.length > 20);
    area.append(make("small"));
    for (const [k, label] of map.columns.entries())
      area.append(make("small", { class: isTurned ? "turned" : "column" }, k % step ? "" : label));
    for (const [k, cell] of cells.entries()) {
      if (k % across === 0) area.append(make("small", { class: "left" }, map.rows[k / across]));
      area.append(cell);
    }
  }
  const axes = map.axes[0] && !map.picture ? `Rows: ${map.axes[0]}. Columns: ${map.axes[1]}.` : "";
  const [key, ranked] = [box(""), ranking(`${map.title}, ranked`, context)];
  const drawing = box("drawing", area, box("note", axes), key);
  return {
    node: box("beside", drawing, map.listed ? ranked.node : ""),
    area,
    cells,
    across,
    summary: map.picture ? area : ranked.body,
    name: (chosen) =>
      chosen.length > 2 ? `${chosen.length} cells` : chosen.map((k) => map.labels[k]).join(" and "),
    paint(shown) {
      const { values } = shown;
      const [top, figure] = [largest(values), formatter(values)];
      for (const [k, cell] of cells.entries()) {
        cell.style.background = shade(values[k] / top, map.signed);
        cell.title = `${map.labels[k]}: ${figure(values[k])}`;
        cell.textContent = map.numbers ? figure(values[k]) : "";
      }
      key.replaceChildren(legend(top, map.signed, map.numbers ? "" : context.unit));
      if (map.listed) ranked.show(entriesOf(map.labels, values), shown, map.signed);
    },
  };
}

/** @param {string[]} labels @param {Vector} values @returns {Entry[]} */
const entriesOf = (labels, values) =>
  labels.map((label, key) => ({ label, value: values[key], key }));

/**
 * @param {{title: string, labels: string[], ranked: boolean}} bars
 * @param {Context} context @returns {Panel}
 */
function barsPanel({ title, labels, ranked }, context) {
  const list = ranking(title, context, ranked);
  return {
    node: list.node,
    summary: list.body,
    name: (chosen) => chosen.map((k) => labels[k].slice(0, 60)).join(", "),
    paint: (shown) => list.show(entriesOf(labels, shown.values), shown),
  };
}
