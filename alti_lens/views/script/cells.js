// Panels of cells that can be selected: maps and lists. Running text is in text.js.

/**
 * What a panel needs from its page.
 * @typedef {{unit: string, settings: Settings, byWord: () => boolean}} Context
 * What a page needs from a panel. `group` gives the cells that are selected with one.
 * @typedef {{node: HTMLElement, area?: HTMLElement, cells?: HTMLElement[], across?: number,
 *   group?: (k: number) => number[], order?: () => number[], name?: (chosen: number[]) => string,
 *   paint?: (values: Vector, own: number[]) => void}} Panel
 */

/**
 * @param {{title: string, rows: string[], columns: string[], labels: string[], axes: string[],
 *   values: (number | null)[], signed: boolean, numbers: boolean, picture: string | null,
 *   aspect: number}} map
 * @param {Context} context @returns {Panel}
 */
function mapPanel(map, { unit }) {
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
  const [key, ranked] = [box(""), ranking(`${map.title}, ranked`)];
  return {
    node: box("beside", box("", area, box("note", axes), key), map.numbers ? "" : ranked.node),
    area,
    cells,
    across,
    name: (chosen) =>
      chosen.length > 2 ? `${chosen.length} cells` : chosen.map((k) => map.labels[k]).join(" and "),
    paint(values) {
      const [top, figure] = [largest(values), formatter(values)];
      for (const [k, cell] of cells.entries()) {
        cell.style.background = shade(values[k] / top, map.signed);
        cell.title = `${map.labels[k]}: ${figure(values[k])}`;
        cell.textContent = map.numbers ? figure(values[k]) : "";
      }
      key.replaceChildren(legend(top, map.signed, map.numbers ? "" : unit));
      ranked.show(
        map.labels.map((label, k) => [label, values[k]]),
        map.signed,
      );
    },
  };
}

/**
 * @param {{title: string, labels: string[], values: number[], ranked: boolean}} bars
 * @returns {Panel}
 */
function barsPanel({ title, labels, values: first, ranked }) {
  const few = 6;
  const area = numberTable(
    title,
    labels.map((label) => [label, 0]),
    formatter([1]),
  );
  const cells = /** @type {HTMLElement[]} */ ([...area.children]);
  const button = make("button", { class: "more" });
  let [order, isOpen] = [range(labels.length), false];
  function arrange() {
    for (const [place, k] of order.entries())
      cells[k].hidden = ranked && !isOpen && place >= few && !cells[k].classList.contains("chosen");
    button.textContent = isOpen ? "Show the largest" : `Show all ${labels.length}`;
    button.hidden = !ranked || labels.length <= few;
  }
  button.onclick = () => {
    isOpen = !isOpen;
    arrange();
  };
  return {
    node: box("", area, button),
    area,
    cells,
    across: 1,
    order: () => order,
    name: (chosen) => chosen.map((k) => labels[k].slice(0, 40)).join(", "),
    paint(values = first) {
      const [top, figure] = [largest(values) || 1, formatter(values)];
      for (const [k, row] of cells.entries()) {
        row.children[1].textContent = figure(values[k]);
        const bar = /** @type {HTMLElement} */ (row.children[2].firstChild);
        bar.style.width = `${(100 * Math.abs(values[k])) / top}%`;
        bar.style.background = shade(Math.sign(values[k]), true);
      }
      const sorted = range(labels.length).sort((a, b) => Math.abs(values[b]) - Math.abs(values[a]));
      if (ranked && `${sorted}` !== `${order}`) {
        order = sorted;
        area.append(...order.map((k) => cells[k]));
      }
      arrange();
    },
  };
}
