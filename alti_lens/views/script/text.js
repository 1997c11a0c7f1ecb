// Running text whose tokens or words take a colour, and can be selected.

/**
 * @typedef {{pieces: string[], words: number[], breaks: number[], sinks: number[],
 *   special: number[], direction: string}} Passage
 */

/**
 * @param {string} name @param {Passage} passage @param {() => boolean} byWord
 * @param {() => void} changed
 */
function textView(name, passage, byWord, changed) {
  const { pieces, words } = passage;
  const cells = pieces.map((piece) => make("span", {}, piece));
  for (const k of passage.special) cells[k].dir = "ltr";
  const node = make("div", {
    class: "text",
    dir: passage.direction,
    role: "group",
    "aria-label": name,
  });
  const breaks = new Set(passage.breaks);
  /** @type {number[][]} */
  const members = [];
  for (const [k, cell] of cells.entries()) {
    node.append(cell, breaks.has(k) ? make("br") : "");
    members[words[k]] = [...(members[words[k]] ?? []), k];
  }
  /** @param {number} k */
  const group = (k) => (byWord() ? members[words[k]] : [k]);
  /** @param {number[]} chosen */
  function spell(chosen) {
    const whole =
      chosen
        .map((k) => pieces[k])
        .join("")
        .trim() || "␣";
    return whole.length > 48 ? `${whole.slice(0, 47)}…` : whole;
  }
  const [title, legend] = [box("title", name), box("note")];
  return {
    node: box("passage", title, node, legend),
    title,
    spell,
    ...picker(node, cells, changed, group),
    /**
     * Gives the largest units. A word is the sum of its tokens, or their `mean`.
     * @param {Vector} values
     * @param {{signed?: boolean, mean?: boolean, own?: number[], top?: number, out?: boolean}} how
     * @returns {[string, number][]}
     */
    paint(values, { signed = false, mean = false, own = [], top = 0, out = false } = {}) {
      const units = (byWord() ? members : range(cells.length).map((k) => [k]))
        .filter((unit) => !(out && unit[0] === 0))
        .map((unit) => ({
          unit,
          value: total(unit.map((k) => values[k])) / (mean ? unit.length : 1),
        }));
      // A sink, or the selection itself, would leave all else blank.
      const aside = new Set([...passage.sinks, ...own]);
      const rest = largest(units.filter((one) => !aside.has(one.unit[0])).map((one) => one.value));
      const peak = largest(units.map((one) => one.value));
      const high = top || (rest ? Math.min(peak, 1.25 * rest) : peak);
      cells[0].style.background = cells[0].title = "";
      cells[0].classList.toggle("out", out);
      for (const { unit, value } of units) {
        for (const k of unit) {
          cells[k].style.background = shade(value / high, signed);
          cells[k].title = `${unit[0]} ${spell(unit)}: ${figure(value)}`;
        }
      }
      const key = (signed ? [-1, 1] : [1]).map((sign) => {
        const patch = make(
          "span",
          {},
          ` ${figure(sign * high)}${peak > high ? " or beyond" : ""} `,
        );
        patch.style.background = shade(sign, signed);
        return patch;
      });
      legend.replaceChildren(...key);
      units.sort((a, b) => Math.abs(b.value) - Math.abs(a.value));
      return units.slice(0, 8).map(({ unit, value }) => [`${unit[0]} ${spell(unit)}`, value]);
    },
  };
}
