// A graph that Graphviz laid out beforehand, at each size that the slider offers.

/**
 * @typedef {[number, number, number, number]} Rectangle Left, top, width and height.
 * @typedef {{title: string, parts: [string, number, number][], count: number, total: number}} Sum
 *   Each part has a label, a value, and the index of its node or -1.
 * @typedef {{name: string, lines: string[], shade: number, group: boolean,
 *   facts: Record<string, string>, breakdowns: Sum[]}} GraphNode
 * @typedef {{ends: number[], kind: string, width: number, dashed: boolean, label: string,
 *   value: number}} Arrow
 * @typedef {{size: number[], cut: string, boxes: [number, Rectangle][], curves: string[][],
 *   streams: string[], frames: Rectangle[], texts: [number[], string][]}} Placement
 * @typedef {{title: string, nodes: GraphNode[], arrows: Arrow[], colours: Record<string, string>,
 *   layouts: Placement[], first: number}} Network
 */

/** @param {Rectangle} rectangle */
const rounded = ([x, y, width, height], name = "") =>
  make("rect", { x, y, width, height, rx: 5, class: name });

/** @param {GraphNode} node @param {Rectangle} rectangle */
function nodeShape(node, rectangle) {
  const [left, top, width, height] = rectangle;
  const shape = rounded(rectangle);
  const colour = shade(Math.sign(node.shade), true).replace(/ \/.*/, ")");
  shape.style.fill = `color-mix(in srgb, ${colour} ${55 * Math.abs(node.shade)}%, var(--paper))`;
  const lines = node.lines.map((line, k) => {
    const y = top + height / 2 + 4 + 14 * (k - (node.lines.length - 1) / 2);
    return make("text", { x: left + width / 2, y }, line);
  });
  const role = { role: "button", tabindex: 0, "aria-label": node.name };
  return make("g", { class: node.group ? "node group" : "node", ...role }, shape, ...lines);
}

/** @param {Arrow} arrow @param {string[]} paths @param {string} colour */
function arrowShape(arrow, [curve, head], colour) {
  const stroke = { stroke: colour, "stroke-width": arrow.width };
  const dashes = { "stroke-dasharray": arrow.dashed ? "7 4" : "none" };
  return make(
    "g",
    {},
    make("title", {}, `${arrow.label}: ${arrow.value.toPrecision(3)}`),
    make("path", { class: "edge", d: curve, ...stroke, ...dashes }),
    make("path", { class: "head", d: head, fill: colour }),
  );
}

/** Buttons that scale a drawing in its scrolling frame. @param {HTMLElement} frame */
function zoomer(frame) {
  const [legible, roomy] = [0.93, 1.3]; // At the first scale, text has just over 11 pixels.
  /** @type {number | null} Until the reader zooms, the drawing follows the frame's width. */
  let scale = null;
  let size = [1, 1];
  const drawing = () => /** @type {HTMLElement} */ (frame.firstChild);
  const current = () => drawing().getBoundingClientRect().width / size[0];
  function apply() {
    const fitted = `clamp(${legible * size[0]}px, 100%, ${roomyWidth()}px)`;
    drawing().style.width = scale === null ? fitted : `${scale * size[0]}px`;
  }
  /** The widest that a drawing gets unasked: all of its height shows, if that is legible. */
  function roomyWidth() {
    return size[0] * Math.max(legible, Math.min(roomy, (0.86 * window.innerHeight) / size[1]));
  }
  /** Change the scale, and keep the middle of the frame where it is. @param {number} next */
  function zoom(next) {
    const ratio = Math.max(0.02, Math.min(4, next)) / current();
    const [across, down] = [frame.clientWidth / 2, frame.clientHeight / 2];
    const [x, y] = [frame.scrollLeft + across, frame.scrollTop + down];
    scale = ratio * current();
    apply();
    frame.scrollTo(x * ratio - across, y * ratio - down);
  }
  const whole = () => Math.min(frame.clientWidth / size[0], (0.86 * window.innerHeight) / size[1]);
  /** @type {[string, string, () => number][]} */
  const actions = [
    ["Zoom out", "−", () => current() / 1.4],
    ["Zoom in", "+", () => current() * 1.4],
    ["Fit", "Fit", whole],
  ];
  const buttons = actions.map(([name, sign, next]) => {
    return button(sign, () => zoom(next()), { "aria-label": name });
  });
  return {
    node: make("span", { class: "zoom" }, ...buttons),
    /** Put a drawing in the frame. @param {HTMLElement} svg @param {number[]} itsSize */
    show(svg, itsSize) {
      size = itsSize;
      frame.replaceChildren(svg);
      apply();
    },
  };
}

/** @param {Network} network @param {Context} context @returns {Panel} */
function networkPanel({ title, nodes, arrows, colours, layouts, first }, { settings }) {
  const [frame, details, count] = [box("scrolls"), box("details"), make("output")];
  const [zoom, overlay] = [zoomer(frame), sheet()];
  const slider = /** @type {HTMLInputElement} */ (
    make("input", { type: "range", min: 0, max: layouts.length - 1, "aria-label": "Edges" })
  );
  slider.value = settings.Edges ?? `${first}`;
  slider.hidden = layouts.length === 1;
  let selected = nodes.findIndex((node) => node.name === settings.Node);
  /** @type {Map<number, HTMLElement>} */
  let nodeShapes = new Map();
  /** @type {HTMLElement[]} */
  let arrowShapes = [];

  /** @param {number} index A node, or -1 for none. @param {Element} [tapped] */
  function select(index, tapped) {
    selected = index;
    settings.Node = nodes[index]?.name ?? "";
    mark(tapped);
  }

  /** Return a label that selects a node, if the page has that node. */
  function link(/** @type {string} */ label, /** @type {number} */ index) {
    if (index < 0) return label;
    const act = () => {
      select(index);
      details.focus({ preventScroll: true }); // The button is gone, and Esc needs a target.
    };
    return button(label, act, { class: "link" });
  }

  function listEdges() {
    const drawn = arrows.slice(0, arrowShapes.length);
    const table = numberTable(
      title,
      drawn.map((arrow) => [link(arrow.label, arrow.ends[1]), arrow.value]),
    );
    const hint = "Select a node, by a click or by Tab and Enter, to see its inputs and outputs.";
    return [box("note", hint), make("h4", {}, "The edges drawn"), table];
  }

  /** @param {GraphNode} node */
  function describe({ name, facts, breakdowns }) {
    const close = button("Clear", () => select(-1), { class: "more" });
    const tables = breakdowns.flatMap((sum) => [
      make("h4", {}, sum.title),
      breakdownTable(
        sum.title,
        sum.parts.map(([label, value, index]) => [link(label, index), value]),
        sum.count,
        sum.total,
      ),
    ]);
    const note = box("note", "These are from the whole result, and not only the edges drawn.");
    return [box("controls", make("h3", {}, name), close), factList(facts), ...tables, note];
  }

  /** Show the selection in the drawing, and beside it if there is room. @param {Element} [tapped] */
  function mark(tapped) {
    for (const [index, shape] of nodeShapes) shape.ariaPressed = `${index === selected}`;
    for (const [k, shape] of arrowShapes.entries())
      shape.classList.toggle(
        "faint",
        nodeShapes.has(selected) && !arrows[k].ends.includes(selected),
      );
    const about = selected < 0 ? [] : describe(nodes[selected]);
    const isBelow = details.getBoundingClientRect().top > frame.getBoundingClientRect().bottom;
    overlay.show(isBelow ? about : [], tapped);
    details.replaceChildren(...(isBelow || selected < 0 ? listEdges() : about));
    details.scrollTop = 0;
  }

  function draw() {
    const { size, cut, boxes, curves, streams, frames, texts } = layouts[Number(slider.value)];
    arrowShapes = curves.map((paths, k) => arrowShape(arrows[k], paths, colours[arrows[k].kind]));
    nodeShapes = new Map(boxes.map(([index, place]) => [index, nodeShape(nodes[index], place)]));
    for (const [index, shape] of nodeShapes) {
      const toggle = () => select(index === selected ? -1 : index, shape);
      shape.onclick = toggle;
      shape.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        toggle();
        event.preventDefault();
        event.stopPropagation();
      };
    }
    const drawing = make(
      "svg",
      { viewBox: `0 0 ${size.join(" ")}`, role: "group", "aria-label": title },
      ...frames.map((place) => rounded(place, "frame")),
      ...streams.map((d) => make("path", { class: "stream", d })),
      ...[...arrowShapes].reverse(),
      ...texts.map(([[x, y], words]) => make("text", { class: "mark", x, y: y + 4 }, words)),
      ...nodeShapes.values(),
    );
    zoom.show(drawing, size);
    count.textContent = cut ? `${curves.length}, with ${cut}` : `${curves.length}`;
    slider.ariaValueText = count.textContent;
    mark();
    // At first, the frame is not yet on the page.
    requestAnimationFrame(() => {
      scrollToOutput();
      if (selected >= 0) mark();
    });
  }

  /** In a frame too narrow for the drawing, start at its top node, where all paths end. */
  function scrollToOutput() {
    const places = [...nodeShapes.values()].map((shape) => shape.getBoundingClientRect());
    const top = places.reduce((a, b) => (b.top < a.top ? b : a));
    const middle = frame.getBoundingClientRect().left + frame.clientWidth / 2;
    frame.scrollLeft += top.left + top.width / 2 - middle;
  }

  slider.oninput = () => {
    settings.Edges = slider.value;
    draw();
  };
  draw();
  details.tabIndex = -1;
  const size = make("label", {}, "Edges ", slider, " ", count);
  const controls = box("controls", zoom.node, size);
  const key = box("controls", ...lineLegend(colours));
  const node = box("", controls, box("beside", box("wide", frame, key), details), overlay.node);
  node.onkeydown = (event) => {
    if (event.key !== "Escape" || selected < 0) return;
    nodeShapes.get(selected)?.focus({ preventScroll: true });
    select(-1);
    event.stopPropagation();
  };
  return { node };
}
