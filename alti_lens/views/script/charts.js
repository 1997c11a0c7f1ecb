// Panels that are drawn on two axes: curves and scatters.

/** @typedef {[number, number, [number, string][]]} Axis Its ends, and its ticks. */

/** An empty plot with its ticks, and the map from values to its pixels. */
function plot(
  /** @type {Axis} */ across,
  /** @type {Axis} */ up,
  /** @type {string[]} */ names,
  /** @type {number} */ widest,
  /** @type {number} */ height,
) {
  // Shrinking the drawing to fit a phone would shrink its labels.
  const width = Math.max(180, Math.min(widest, window.innerWidth - 150));
  const longest = largest(across[2].map((tick) => tick[1].length));
  const isTurned = 7 * longest * across[2].length > width;
  const [left, below] = [
    34 + 7 * largest(up[2].map((tick) => tick[1].length)),
    isTurned ? 28 + 6.3 * longest : 40,
  ];
  const x = (/** @type {number} */ u) => left + (width * (u - across[0])) / (across[1] - across[0]);
  const y = (/** @type {number} */ u) => 8 + (height * (up[1] - u)) / (up[1] - up[0]);
  const node = make("svg", {
    viewBox: `0 0 ${left + width + 20} ${height + 8 + below}`,
    role: "img",
  });
  node.style.maxWidth = `${left + width + 20}px`;
  /** @param {number} a @param {number} b @param {string} words @param {string} anchor */
  const label = (a, b, words, anchor, turned = false) =>
    make(
      "text",
      { "text-anchor": anchor, transform: `translate(${a} ${b}) rotate(${turned ? -90 : 0})` },
      words,
    );
  for (const [u, words] of up[2])
    node.append(
      make("path", { class: "grid", d: `M${left} ${y(u)}h${width}` }),
      label(left - 6, y(u) + 4, words, "end"),
    );
  for (const [u, words] of across[2])
    node.append(
      isTurned
        ? label(x(u) + 4, height + 14, words, "end", true)
        : label(x(u), height + 24, words, "middle"),
    );
  node.append(
    label(14, height / 2, names[0], "middle", true),
    label(left + width / 2, height + 4 + below, names[1], "middle"),
  );
  return { node, x, y };
}

/**
 * @param {{title: string, across: Axis, up: Axis, axes: string[], colours: Record<string, string>,
 *   lines: {points: number[][], kind: string, weight: number, label: string, value: number | null}[]
 * }} diagram
 * @returns {Panel}
 */
function diagramPanel({ title, across, up, axes, colours, lines }) {
  const height = Math.max(240, Math.min(560, 30 * up[2].length));
  const { node, x, y } = plot(across, up, axes, 620, height);
  const paths = lines.map((line) =>
    make("path", {
      class: "line",
      d: `M${line.points.map(([a, b]) => `${x(a)} ${y(b)}`).join("L")}`,
      stroke: colours[line.kind],
      "stroke-width": 0.8 + 5 * Math.abs(line.weight),
      "stroke-dasharray": line.weight < 0 ? "5 6" : "none",
    }),
  );
  node.append(...paths.reverse());
  const valued = lines.filter((line) => line.value !== null);
  const list = numberTable(
    title,
    valued.map((line) => [line.label, line.value]),
  );
  const figure = box("wide", box("controls", ...lineLegend(colours)), node);
  return { node: box("beside", figure, box("ranking", list)) };
}

/** Return an axis with round ticks that spans the values. @param {number[]} values @returns {Axis} */
function axisOf(values) {
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const span = high - low || 1;
  const power = 10 ** Math.floor(Math.log10(span / 5));
  const step = ([1, 2, 5].find((k) => span / (k * power) <= 6) ?? 10) * power;
  const first = Math.ceil(low / step);
  const ticks = range(Math.floor(high / step) - first + 1, first).map((k) => k * step);
  return [low - span / 12, high + span / 12, ticks.map((u) => [u, `${Number(u.toPrecision(3))}`])];
}

/**
 * @param {{title: string, labels: string[], methods: string[], values: (number | null)[],
 *   outliers: [number, number][][][]}} scatter
 * @param {Context} context @returns {Panel}
 */
function scatterPanel({ title, labels, methods, values, outliers }, { settings }) {
  const first = [Math.max(0, Math.min(1, methods.length - 2)), methods.length - 1];
  const menus = ["Across", "Up"].map((name, k) => menu(name, methods, settings, draw, first[k]));
  const [figure, verdict, status] = [box(""), box("note"), box("status")];
  const pick = (/** @type {number} */ k) => {
    settings[title] = settings[title] === labels[k] ? "" : labels[k];
    draw();
  };
  const apart = ranking(`${title}, furthest apart`, { pick, spare: () => 0 });

  function draw() {
    const [across, up] = menus.map(({ input }) => input.selectedIndex);
    const [a, b] = [across, up].map((m) =>
      labels.map((_, k) => values[m * labels.length + k] ?? 0),
    );
    const { node, x, y } = plot(axisOf(a), axisOf(b), [methods[up], methods[across]], 460, 300);
    const [ofA, ofB] = [formatter(a), formatter(b)];
    const describe = (/** @type {number} */ k) =>
      `${labels[k]}: ${ofA(a[k])} across, ${ofB(b[k])} up`;
    const chosen = range(labels.length).filter((k) => labels[k] === settings[title]);
    const entries = outliers[across][up].map(([key, value]) => ({
      label: labels[key],
      value,
      key,
    }));
    /** @type {number[]} */
    const named = [];
    for (const k of [...chosen, ...entries.map((entry) => entry.key)]) {
      const hasRoom = named.every(
        (j) =>
          Math.abs(x(a[j]) - x(a[k])) > 3.5 * (labels[j].length + labels[k].length) + 8 ||
          Math.abs(y(b[j]) - y(b[k])) > 14,
      );
      if (hasRoom) named.push(k);
    }
    const points = labels.map((_, k) => {
      const place = { cx: x(a[k]), cy: y(b[k]), r: chosen.includes(k) ? 6 : 3.5 };
      const point = make("circle", place, make("title", {}, describe(k)));
      point.classList.toggle(
        "apart",
        entries.some((entry) => entry.key === k),
      );
      point.onclick = () => pick(k);
      return point;
    });
    node.append(
      ...points,
      ...named.map((k) => make("text", { class: "name", x: x(a[k]), y: y(b[k]) - 8 }, labels[k])),
    );
    figure.replaceChildren(node);
    status.textContent = chosen.length ? describe(chosen[0]) : "Click a point or a name.";
    verdict.textContent = entries.length
      ? "Furthest apart, as the scaled score up minus that across:"
      : "The two agree, up to a factor and rounding.";
    apart.show(entries, { others: [], sums: false, chosen });
  }
  draw();
  const controls = box("controls", ...menus.map((one) => one.node));
  const list = box("ranking", verdict, apart.node);
  return { node: box("beside", box("wide", controls, figure, status), list) };
}
