// Helpers that every view uses. The files of this folder are joined into one closure.

/**
 * @typedef {ArrayLike<number>} Vector
 * @typedef {{rows: number, columns: number, lower: boolean, half: boolean, data: string}} Packed
 * @typedef {{rows: number, columns: number, values: Float32Array}} Matrix
 * @typedef {Record<string, string>} Settings The controls' values and the selection, which outlast
 *   a batch's row.
 * @typedef {[string, number][]} Terms Named numbers.
 * @typedef {{label: string, value: number, key: number}} Entry A row of a list, for the cell `key`.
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

/**
 * Return a formatter that keeps three digits of the largest value, and two decimals up to 1,000.
 * @param {Vector} values
 */
function formatter(values) {
  const power = Math.floor(Math.log10(largest(values) || 1));
  const digits = power > 2 ? 0 : Math.max(2, Math.min(7, 2 - power));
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
 * @param {boolean} hasTotal Whether the last row is a total, which gets no bar.
 */
function numberTable(name, rows, signed = true, hasTotal = false) {
  const numbers = rows.slice(0, hasTotal ? -1 : undefined).map((row) => row[1] ?? 0);
  const [top, figure] = [largest(numbers) || 1, formatter(numbers)];
  const lines = rows.map(([label, value], k) => {
    const bar = box("bar");
    bar.style.width = `${(100 * Math.abs(numbers[k] ?? 0)) / top}%`;
    bar.style.background = shade(Math.sign(value ?? 0), signed);
    const words = make("bdi", {}, label);
    words.title = words.textContent ?? "";
    return make("tr", {}, ...[words, figure(value), bar].map((cell) => make("td", {}, cell)));
  });
  return make("table", { class: "numbers", "aria-label": name }, ...lines);
}

/**
 * The largest parts of a sum, then a row for the rest, any other terms, and the total.
 * @param {string} name @param {[Node | string, number][]} parts
 * @param {number} count How many such parts there are. @param {number} sum Their sum.
 * @param {Terms} others
 */
function breakdownTable(name, parts, count, sum, others = [], signed = true) {
  const rows = [...parts];
  const rest = sum - total(parts.map((part) => part[1]));
  if (count > parts.length)
    rows.push([`The other ${(count - parts.length).toLocaleString("en")}`, rest]);
  rows.push(...others, ["Total", sum + total(others.map((term) => term[1]))]);
  const table = numberTable(name, rows, signed, true);
  table.classList.add("breakdown");
  return table;
}

/** @param {string} label @param {(event: MouseEvent) => void} act */
function button(label, act, attributes = {}) {
  const node = make("button", attributes, label);
  node.onclick = act;
  return node;
}

/**
 * A selection's result, for a screen too narrow to show it beside the selection. It lies over the
 * half of the screen that was not tapped, so it covers nothing that was, and moves nothing.
 */
function sheet() {
  const node = make("div", { class: "sheet", hidden: "" });
  return {
    node,
    /** @param {(Node | string)[]} content @param {Element} [tapped] */
    show(content, tapped) {
      const place = tapped?.getBoundingClientRect();
      if (place) node.classList.toggle("top", place.top + place.bottom > window.innerHeight);
      node.replaceChildren(...content);
      node.hidden = !content.length;
      node.scrollTop = 0;
    },
  };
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

/**
 * A list of the largest numbers, with a button for all. A click on a name picks its entry.
 * It keeps its height whatever it shows, so that nothing below it moves.
 * @param {string} name @param {Pick<Context, "pick" | "spare">} context
 */
function ranking(name, { pick, spare }, isSorted = true) {
  const body = make("div", { class: isSorted ? "rows sorted" : "rows", tabindex: -1 });
  let isOpen = false;
  let draw = () => {};
  const toggle = () => {
    isOpen = !isOpen;
    draw();
  };
  const more = button("", toggle, { class: "more" });

  /** @param {Entry} entry @param {number[]} chosen */
  function label({ label, key }, chosen) {
    if (!pick) return label;
    const act = (/** @type {MouseEvent} */ event) => {
      pick(key, /** @type {Element} */ (event.target));
      // The rows are new, and the keyboard needs a place to go on from.
      const pressed = /** @type {HTMLElement?} */ (body.querySelector(`[data-key="${key}"]`));
      (pressed ?? body).focus({ preventScroll: true });
    };
    const attributes = { class: "link", "data-key": key, "aria-pressed": chosen.includes(key) };
    return button(label, act, attributes);
  }

  return {
    node: box("ranking", more, body),
    body,
    /** @param {Entry[]} entries @param {Omit<Shown, "values">} shown */
    show(entries, { others, sums, chosen }, signed = true) {
      if (isSorted) entries.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
      const few = isSorted && entries.length > 7 ? 6 : entries.length; // No rest of only one.
      draw = () => {
        const listed = isOpen ? entries : entries.slice(0, few);
        /** @type {[Node | string, number][]} */
        const rows = listed.map((entry) => [label(entry, chosen), entry.value]);
        const sum = total(entries.map((entry) => entry.value));
        body.replaceChildren(
          sums
            ? breakdownTable(name, rows, entries.length, sum, others, signed)
            : numberTable(name, [...rows, ...others], signed),
        );
        body.style.setProperty(
          "--rows",
          `${listed.length + spare(listed.length < entries.length)}`,
        );
        more.textContent = isOpen ? "Show the largest" : `Show all ${entries.length}`;
        more.hidden = entries.length <= few;
      };
      draw();
    },
  };
}
