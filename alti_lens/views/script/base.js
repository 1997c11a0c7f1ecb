// What every view is made of. The files of this folder are joined into one closure.

/**
 * @typedef {{rows: number, columns: number, values: string, places?: string, kept: number}} Packed
 * @typedef {{each: (visit: (row: number, column: number, value: number) => void) => void,
 *   rows: number, columns: number, kept: number}} Matrix
 * @typedef {ArrayLike<number>} Vector
 */

/**
 * Strings become text nodes, so no token is ever markup.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 * @returns {HTMLElement}
 */
function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "path", "circle", "text", "title", "g"].includes(tag);
  const space = `http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`;
  const node = /** @type {HTMLElement} */ (document.createElementNS(space, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  for (const child of children) node.append(child);
  return node;
}

/** @param {Packed} packed @returns {Matrix} */
function unpack(packed) {
  /** @param {string} text */
  const bytes = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer;
  const values = new Float32Array(bytes(packed.values));
  const places = packed.places === undefined ? null : new Uint32Array(bytes(packed.places));
  return {
    ...packed,
    each(visit) {
      for (let k = 0; k < values.length; k++) {
        const place = places ? places[k] : k;
        visit(Math.floor(place / packed.columns), place % packed.columns, values[k]);
      }
    },
  };
}

/** The weighted sum of the rows. @param {Matrix} matrix @param {Vector} weights */
function ofRows(matrix, weights) {
  const sum = new Float64Array(matrix.columns);
  matrix.each((i, j, value) => {
    sum[j] += weights[i] * value;
  });
  return sum;
}

/** The weighted sum of the columns. @param {Matrix} matrix @param {Vector} weights */
function ofColumns(matrix, weights) {
  const sum = new Float64Array(matrix.rows);
  matrix.each((i, j, value) => {
    sum[i] += weights[j] * value;
  });
  return sum;
}

/** @param {number} length @param {number[]} chosen @param {number} weight */
function marks(length, chosen, weight = 1) {
  const vector = new Float64Array(length);
  for (const k of chosen) vector[k] = weight;
  return vector;
}

/** @param {number} count @param {number} start */
const range = (count, start = 0) => Array.from({ length: count }, (_, k) => start + k);
/** @param {Vector} values */
const total = (values) => Array.from(values).reduce((a, b) => a + b, 0);
/** @param {Vector} values */
const largest = (values) => Array.from(values).reduce((a, b) => Math.max(a, Math.abs(b)), 0);
/** @param {number} value */
const figure = (value) => `${Number(value.toPrecision(3))}`;

/** Translucent, so that it suits any theme. @param {number} share @param {boolean} signed */
function shade(share, signed) {
  const colour = !signed ? "140 110 230" : share < 0 ? "50 135 220" : "235 95 60";
  return `rgb(${colour} / ${(0.75 * Math.min(1, Math.abs(share) || 0)).toFixed(3)})`;
}

/** @param {string} label @param {string[]} options @param {() => void} changed */
function menu(label, options, changed, first = 0) {
  const items = options.map((option) => make("option", {}, option));
  const input = /** @type {HTMLSelectElement} */ (
    make("select", { "aria-label": label }, ...items)
  );
  input.selectedIndex = first;
  input.onchange = changed;
  return { node: make("label", {}, `${label} `, input), input };
}

/** @param {string} label @param {boolean} on @param {() => void} changed */
function toggle(label, on, changed) {
  const input = /** @type {HTMLInputElement} */ (make("input", { type: "checkbox" }));
  input.checked = on;
  input.onchange = changed;
  return { node: make("label", {}, input, ` ${label}`), input };
}

/** @param {Matrix[]} matrices */
function omissions(matrices) {
  const kept = Math.min(...matrices.map((matrix) => matrix.kept));
  const part = `${Math.floor(100 * kept)}% or more of each matrix's absolute sum`;
  return kept < 1 ? `This page keeps only the largest entries: ${part}. The result has all.` : "";
}

/** @param {string} name @param {(Node | string)[]} children */
const box = (name, ...children) => make("div", { class: name }, ...children);

/**
 * Cells that the pointer previews, and that a click, a drag or the arrow keys select.
 * @param {HTMLElement} node
 * @param {HTMLElement[]} cells
 * @param {() => void} changed
 * @param {(k: number) => number[]} group the cells that go with one
 * @param {number} across how far the up and down keys move
 */
function picker(node, cells, changed, group = (k) => [k], across = 10) {
  const index = new Map(cells.map((cell, k) => [/** @type {EventTarget} */ (cell), k]));
  let [anchor, end, hovered] = [-1, -1, -1];
  /** @param {Event} event */
  const at = (event) => index.get(/** @type {EventTarget} */ (event.target)) ?? -1;
  /** @param {number} k @param {boolean} extend */
  function select(k, extend) {
    [anchor, end, hovered] = [extend && anchor >= 0 ? anchor : k, k, -1];
    changed();
  }
  node.tabIndex = 0;
  node.onmousedown = (event) => {
    if (at(event) >= 0)
      select(at(event) === anchor && anchor === end ? -1 : at(event), event.shiftKey);
  };
  node.onmouseover = (event) => {
    if (at(event) >= 0 && event.buttons === 1) select(at(event), true);
    else if (anchor < 0 && at(event) >= 0) {
      hovered = at(event);
      changed();
    }
  };
  node.onmouseleave = () => hovered >= 0 && select(-1, false);
  node.onkeydown = (event) => {
    const own = end < 0 ? [-1] : group(end);
    const forward = node.dir === "rtl" ? "ArrowLeft" : "ArrowRight";
    /** @type {Record<string, number>} */
    const moves = { ArrowLeft: own[0] - 1, ArrowRight: own[0] - 1, Home: 0, End: cells.length };
    Object.assign(moves, { ArrowUp: end - across, ArrowDown: end + across });
    moves[forward] = own[own.length - 1] + 1;
    if (event.key === "Escape") select(-1, false);
    else if (event.key in moves) {
      select(Math.max(0, Math.min(cells.length - 1, moves[event.key])), event.shiftKey);
      cells[end].scrollIntoView({ block: "nearest" });
    } else return;
    event.preventDefault();
    event.stopPropagation();
  };
  return {
    clear() {
      anchor = end = hovered = -1;
    },
    /** The cells that are selected, else those under the pointer, else `otherwise`. */
    chosen(/** @type {number[]} */ otherwise = []) {
      const ends = anchor < 0 ? [hovered, hovered] : [anchor, end].sort((a, b) => a - b);
      const span = ends[0] < 0 ? otherwise : range(ends[1] - ends[0] + 1, ends[0]);
      const all = new Set(span.flatMap(group));
      for (const [k, cell] of cells.entries()) cell.classList.toggle("chosen", all.has(k));
      return [...all];
    },
  };
}

/**
 * A layer-by-head map.
 * @param {string} name @param {number} layers @param {string[]} labels @param {() => void} changed
 */
function headMap(name, layers, labels, changed) {
  const across = labels.length / layers;
  const cells = labels.map((label) => make("span", { "data-head": label }));
  const node = make("div", { class: "map", role: "group", "aria-label": name });
  node.style.gridTemplateColumns = `2em repeat(${across}, ${across > 32 ? 0.7 : 1.35}em)`;
  node.append(
    make("small"),
    ...labels
      .slice(0, across)
      .map((label, k) => make("small", {}, across > 32 && k % 4 ? "" : label.replace(/.*H/, ""))),
  );
  for (const [k, cell] of cells.entries()) {
    if (k % across === 0) node.append(make("small", {}, `${k / across}`));
    node.append(cell);
  }
  return {
    node: box("heads", box("title", name), node),
    ...picker(node, cells, changed, undefined, across),
    paint(/** @type {Vector} */ values, signed = true) {
      const top = largest(values);
      for (const [k, cell] of cells.entries()) {
        cell.style.background = shade(values[k] / top, signed);
        cell.title = `${labels[k]}: ${figure(values[k])}`;
      }
    },
  };
}

/** Named numbers, with bars. @param {string} name */
function bars(name) {
  const node = make("table", { "aria-label": name });
  return {
    node: box("bars", box("title", name), node),
    /** @param {[string, number][]} rows */
    show(rows, signed = true, prefix = "") {
      const top = largest(rows.map((row) => row[1]));
      const lines = rows.map(([label, value]) => {
        const bar = box("bar");
        bar.style.width = `${(5 * Math.abs(value)) / (top || 1)}em`;
        bar.style.background = shade(Math.sign(value), signed);
        const cells = [label, prefix + figure(value), bar].map((cell) => make("td", {}, cell));
        return make("tr", {}, ...cells);
      });
      node.replaceChildren(...lines);
    },
  };
}
