// The views that are drawn: routes, and one method against another.

/**
 * An edge is its layer, its start and end positions, its kind, its weight, and its heads.
 * @typedef {[number, number, number, string, number, string]} Edge
 * @param {{labels: string[], layers: number, pos: number, threshold: number, lowest: number,
 *   edges: Edge[]}} scene
 */
function routesView(scene) {
  const highest = Math.max(0.5, scene.threshold);
  const limits = { min: scene.lowest, max: highest, step: "any", "aria-label": "Threshold" };
  const slider = /** @type {HTMLInputElement} */ (make("input", { type: "range", ...limits }));
  slider.value = `${scene.threshold}`;
  slider.oninput = draw;
  const [shown, graph, top] = [make("output"), box("wide"), bars("Heaviest edges")];

  /** The edges come from the top down, so one sweep finds those that reach the prediction. */
  function reaching(/** @type {number} */ threshold) {
    const reached = new Set([`${scene.layers - 1} ${scene.pos}`]);
    return scene.edges.filter(([layer, start, end, kind, weight]) => {
      const isUpper = kind === "mlp" || kind === "skip";
      if (weight <= threshold || !reached.has(`${layer} ${end}${isUpper ? "" : " mid"}`))
        return false;
      return reached.add(isUpper ? `${layer} ${end} mid` : `${layer - 1} ${start}`);
    });
  }

  function draw() {
    const edges = reaching(slider.valueAsNumber);
    const columns = [...new Set([scene.pos, ...edges.map((edge) => edge[1])])].sort(
      (a, b) => a - b,
    );
    const [across, up] = [Math.max(20, Math.min(70, 760 / columns.length)), 44];
    const places = new Map(columns.map((column, k) => [column, 50 + (k + 0.5) * across]));
    /** @param {number} column */
    const x = (column) => places.get(column) ?? 0;
    /** @param {number} layer */
    const y = (layer) => 10 + (scene.layers - layer) * up;
    const svg = make("svg", { width: 110 + columns.length * across, height: y(0) + 180 });
    const moving = edges.filter((edge) => edge[3] === "attention").sort((a, b) => b[4] - a[4]);
    /** @param {Edge} edge */
    const describe = ([layer, start, end, kind, , heads]) =>
      `${heads || `layer ${layer} ${kind}`}: ${scene.labels[start]} → ${scene.labels[end]}`;
    for (const edge of edges) {
      const [layer, start, end, kind, weight] = edge;
      const [low, high] = kind === "mlp" || kind === "skip" ? [0.6, 1] : [0, 0.6];
      const bend = kind === "mlp" ? `Q${x(end) + 16} ${y(layer + 0.8)} ` : "L";
      const d = `M${x(start)} ${y(layer + low)}${bend}${x(end)} ${y(layer + high)}`;
      const width = kind === "attention" || kind === "mlp" ? 0.8 + 5 * weight : 1;
      const hover = make("title", {}, `${describe(edge)}: ${figure(weight)}`);
      svg.append(make("path", { d, class: kind, "stroke-width": width }, hover));
    }
    const taken = new Set();
    for (const [layer, start, end, , , heads] of moving) {
      const middle = (x(start) + x(end)) / 2;
      const spot = Math.round(middle / 30);
      if ([-1, 0, 1].some((near) => taken.has(`${layer} ${spot + near}`))) continue;
      taken.add(`${layer} ${spot}`);
      const place = { x: middle, y: y(layer + 0.4), "text-anchor": "middle", class: "head" };
      svg.append(make("text", place, heads.split(" ")[0]));
    }
    for (const layer of range(scene.layers))
      svg.append(make("text", { x: 0, y: y(layer + 0.4) }, `L${layer}`));
    for (const column of columns) {
      const transform = `translate(${x(column) + 4} ${y(0) + 6}) rotate(-90)`;
      svg.append(
        make("text", { transform, "text-anchor": "end", class: "column" }, scene.labels[column]),
      );
    }
    graph.replaceChildren(svg);
    shown.textContent = ` ${figure(slider.valueAsNumber)}: ${moving.length} attention edges`;
    top.show(
      moving.slice(0, 10).map((edge) => [describe(edge), edge[4]]),
      false,
    );
  }
  draw();
  const limit = `This page keeps only the largest edges, those above ${figure(scene.lowest)}.`;
  const key = "Blue is attention, orange an MLP, grey the residual.";
  const controls = make("label", {}, "Threshold ", slider, shown);
  return [
    box("title", "Information flow routes"),
    controls,
    graph,
    top.node,
    box("note", `${key} ${limit}`),
  ];
}

/**
 * @typedef {{labels: string[], scores: [string, number[]][]}} Unit
 * @param {{layers: number, heads: Unit, tokens: Unit}} scene
 */
function compareView(scene) {
  const unit = menu("Compare", ["heads", "tokens"], offer);
  const [across, up] = ["Across", "Up"].map((label) => menu(label, [], draw));
  const [chart, outliers, picked] = [
    box("wide"),
    bars("Outliers, in standard deviations"),
    bars("Selected head"),
  ];
  const maps = scene.heads.scores.map(([method, values], k) => {
    const map = headMap(method, scene.layers, scene.heads.labels, () => pick(k));
    map.paint(values);
    return map;
  });
  const current = () => (unit.input.selectedIndex ? scene.tokens : scene.heads);

  function pick(/** @type {number} */ active) {
    for (const [k, map] of maps.entries()) if (k !== active) map.clear();
    const chosen = maps[active].chosen();
    for (const map of maps) map.chosen(chosen);
    const names = chosen.map((k) => scene.heads.labels[k]).join("+");
    const rows = names ? scene.heads.scores : [];
    picked.show(
      rows.map(([method, values]) => [`${names} ${method}`, total(chosen.map((k) => values[k]))]),
    );
  }

  function offer() {
    for (const [k, { input }] of [across, up].entries()) {
      input.replaceChildren(...current().scores.map(([method]) => make("option", {}, method)));
      input.selectedIndex = k * (input.length - 1);
    }
    draw();
  }

  /** @param {number[]} values */
  function standardised(values) {
    const centred = values.map((value) => value - total(values) / values.length);
    const spread = Math.sqrt(total(centred.map((value) => value ** 2)) / values.length);
    return centred.map((value) => value / (spread || 1));
  }

  function draw() {
    const { labels, scores } = current();
    if (!scores.length) return chart.replaceChildren();
    const [[xName, xs], [yName, ys]] = [across, up].map(({ input }) => scores[input.selectedIndex]);
    /** @param {number[]} values @param {number} from @param {number} to */
    function axis(values, from, to) {
      const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
      const at = (/** @type {number} */ value) =>
        from + ((to - from) * (value - low)) / (high - low || 1);
      return { low, high, at };
    }
    const [x, y] = [axis(xs, 70, 450), axis(ys, 300, 30)];
    const d = `M70 ${y.at(0)}H450M${x.at(0)} 30V300`;
    const svg = make("svg", { width: 560, height: 345 }, make("path", { d, class: "residual" }));
    for (const value of [x.low, x.high])
      svg.append(make("text", { x: x.at(value) - 12, y: 320 }, figure(value)));
    for (const value of [y.low, y.high])
      svg.append(make("text", { x: 0, y: y.at(value) + 4 }, figure(value)));
    svg.append(
      make("text", { x: 260, y: 338, "text-anchor": "middle" }, xName),
      make("text", { x: 0, y: 12 }, yName),
    );
    for (const [k, label] of labels.entries()) {
      const hover = make("title", {}, `${label}: ${figure(xs[k])}, ${figure(ys[k])}`);
      svg.append(make("circle", { cx: x.at(xs[k]), cy: y.at(ys[k]), r: 3.5 }, hover));
    }
    const [a, b] = [xs, ys].map(standardised);
    const far = range(labels.length)
      .sort((i, j) => Math.abs(b[j] - a[j]) - Math.abs(b[i] - a[i]))
      .slice(0, 6);
    for (const k of far)
      svg.append(
        make("text", { x: x.at(xs[k]) + 6, y: y.at(ys[k]) - 3, class: "head" }, labels[k]),
      );
    chart.replaceChildren(svg);
    outliers.show(far.map((k) => [labels[k], b[k] - a[k]]));
  }
  offer();
  const controls = box("row", unit.node, across.node, up.node);
  return [
    box("row", ...maps.map((map) => map.node), picked.node),
    controls,
    box("row", chart, outliers.node),
  ];
}
