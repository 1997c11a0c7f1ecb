// Helpers that every view uses. The files of this folder are joined into one closure.

/**
 * @typedef {ArrayLike<number>} Vector
 * @typedef {{rows: number, columns: number, lower: boolean, half: boolean, data: string}} Packed
 * @typedef {{rows: number, columns: number, values: Float32Array}} Matrix
 * @typedef {Record<string, string>} Settings The controls' values, which outlast a batch's row.
 */

/**
 * Strings become text nodes, so no token is ever markup.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 * @returns {HTMLElement}
 */
function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "path", "circle", "rect", "title", "text", "g"].includes(tag);
  const space = `http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`;
  const node = /** @type {HTMLElement} */ (document.createElementNS(space, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  for (const child of children) node.append(child);
  return node;
}

/** @param {string} name @param {(Node | string)[]} children */
const box = (name, ...children) => make("div", { class: name }, ...children);
/** @param {number} count @param {number} start */
const range = (count, start = 0) => Array.from({ length: count }, (_, k) => start + k);
/** @param {Vector} values */
const total = (values) => Array.from(values).reduce((a, b) => a + b, 0);
/** @param {Vector} values */
const largest = (values) => Array.from(values).reduce((a, b) => Math.max(a, Math.abs(b)), 0);

/** Return a formatter that rounds to the third digit of the largest value. @param {Vector} values */
function formatter(values) {
  const digits = Math.max(0, Math.min(7, 2 - Math.floor(Math.log10(largest(values) || 1))));
  return (/** @type {number | null} */ value) =>
    value === null ? "none" : value.toFixed(digits).replace(/^-(?=[0.]*$)/, "");
}

/** A translucent colour suits any theme. @param {number} share @param {boolean} signed */
function shade(share, signed) {
  const colour = !signed ? "140 110 230" : share < 0 ? "50 135 220" : "235 95 60";
  return `rgb(${colour} / ${(0.78 * Math.min(1, Math.abs(share) || 0)).toFixed(3)})`;
}

/** A colour scale with its ends and its unit. */
function legend(
  /** @type {number} */ high,
  /** @type {boolean} */ signed,
  unit = "",
  past = false,
) {
  const ramp = make("span", { class: "ramp" });
  const stops = [...(signed ? [-1, -0.001] : []), 0.001, 1].map((share) => shade(share, signed));
  const places = signed ? [0, 50, 50, 100] : [0, 100];
  ramp.style.background = `linear-gradient(90deg,${stops.map((s, k) => `${s} ${places[k]}%`)})`;
  const figure = formatter([high]);
  const top = `${figure(high)}${past ? " or beyond" : ""}`;
  return box("legend", signed ? figure(-high) : "0", ramp, top, make("span", {}, unit));
}

/** @param {Packed} packed @returns {Matrix} */
function unpack({ rows, columns, lower, half, data }) {
  const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0)).buffer;
  const stored = half ? Float32Array.from(new Uint16Array(bytes), ofHalf) : new Float32Array(bytes);
  if (!lower) return { rows, columns, values: stored };
  const values = new Float32Array(rows * columns);
  for (let i = 0, k = 0; i < rows; k += ++i) values.set(stored.subarray(k, k + i + 1), i * columns);
  return { rows, columns, values };
}

/** Read the bits of a half-precision number that is not negative. @param {number} bits */
function ofHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  return exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
}

/** The weighted sum of a matrix's rows, or of its columns. */
function times(/** @type {Vector} */ weights, /** @type {Matrix} */ matrix, transposed = false) {
  const { rows, columns, values } = matrix;
  const sum = new Float64Array(transposed ? rows : columns);
  for (let i = 0; i < rows; i++) {
    if (!transposed && !weights[i]) continue;
    for (let j = 0; j < columns; j++) {
      if (transposed) sum[i] += weights[j] * values[i * columns + j];
      else sum[j] += weights[i] * values[i * columns + j];
    }
  }
  return sum;
}

/**
 * @param {string} label @param {string[]} options @param {Settings} settings
 * @param {() => void} changed
 */
function menu(label, options, settings, changed, first = 0) {
  const items = options.map((option) => make("option", {}, option));
  const input = /** @type {HTMLSelectElement} */ (
    make("select", { "aria-label": label }, ...items)
  );
  const kept = options.indexOf(settings[label]);
  input.selectedIndex = kept < 0 ? first : kept;
  input.onchange = () => {
    settings[label] = options[input.selectedIndex];
    changed();
  };
  return { node: make("label", {}, `${label} `, input), input };
}

/**
 * Rows of a name, a number and a bar.
 * @param {string} name @param {[Node | string, number | null][]} rows
 * @param {(value: number | null) => string} figure
 */
function numberTable(name, rows, figure, signed = true) {
  const top = largest(rows.map((row) => row[1] ?? 0)) || 1;
  const lines = rows.map(([label, value]) => {
    const bar = box("bar");
    bar.style.width = `${(100 * Math.abs(value ?? 0)) / top}%`;
    bar.style.background = shade(Math.sign(value ?? 0), signed);
    const cells = [make("bdi", {}, label), figure(value), bar];
    return make("tr", {}, ...cells.map((cell) => make("td", {}, cell)));
  });
  return make("table", { class: "numbers", "aria-label": name }, ...lines);
}

/**
 * The largest parts of a sum, then a row for the rest and a row for the total.
 * @param {string} name @param {[Node | string, number][]} parts
 * @param {number} count How many parts the whole sum has. @param {number} sum
 */
function breakdownTable(name, parts, count, sum) {
  const rows = [...parts];
  const rest = sum - total(parts.map((part) => part[1]));
  if (count > parts.length)
    rows.push([`The other ${(count - parts.length).toLocaleString("en")}`, rest]);
  rows.push(["Total", sum]);
  const table = numberTable(name, rows, formatter(rows.map((row) => row[1])));
  table.classList.add("breakdown");
  return table;
}

/** A list of named texts. @param {Record<string, string>} facts */
function factList(facts) {
  const items = Object.entries(facts).flatMap(([name, words]) => [
    make("dt", {}, name),
    make("dd", {}, make("bdi", {}, words)),
  ]);
  return items.length ? make("dl", {}, ...items) : "";
}

/** A legend of the kinds of line. @param {Record<string, string>} colours */
function lineLegend(colours) {
  return Object.entries(colours).map(([kind, colour]) => {
    const stroke = make("span", { class: "stroke" });
    stroke.style.background = colour;
    return make("span", {}, stroke, kind);
  });
}

/** A table of the largest numbers, with a button for all. @param {string} name */
function ranking(name, few = 6) {
  const [body, button] = [box(""), make("button", { class: "more" })];
  /** @type {{rows: [string, number][], signed: boolean}} */
  let shown = { rows: [], signed: true };
  let isOpen = false;
  function draw() {
    const rows = [...shown.rows].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
    const figure = formatter(rows.map((row) => row[1]));
    body.replaceChildren(
      numberTable(name, isOpen ? rows : rows.slice(0, few), figure, shown.signed),
    );
    button.textContent = isOpen ? "Show the largest" : `Show all ${rows.length}`;
    button.hidden = rows.length <= few;
  }
  button.onclick = () => {
    isOpen = !isOpen;
    draw();
  };
  return {
    node: box("ranking", body, button),
    show(/** @type {[string, number][]} */ rows, signed = true) {
      shown = { rows, signed };
      draw();
    },
  };
}
