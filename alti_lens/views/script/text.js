// Running text whose tokens or words take a colour, and can be selected.

/**
 * @param {{title: string, pieces: string[], words: number[], breaks: number[], sinks: number[],
 *   special: number[], starts: number[], direction: string, signed: boolean, mean: boolean}} text
 * @param {Context} context @returns {Panel}
 */
function textPanel(text, context) {
  const { unit, byWord } = context;
  const { pieces, words } = text;
  const cells = pieces.map((piece) => make("span", {}, piece));
  for (const k of text.special) cells[k].dir = "ltr";
  const area = make("div", {
    class: "text",
    dir: text.direction,
    role: "group",
    "aria-label": text.title,
  });
  const breaks = new Set(text.breaks);
  for (const [k, cell] of cells.entries()) area.append(cell, breaks.has(k) ? make("br") : "");

  // A character that is split over tokens is one unit, since half of it cannot be drawn.
  const [characters, wholeWords] = [
    (/** @type {number} */ k) => !pieces[k],
    (/** @type {number} */ k) => words[k] === words[k - 1],
  ].map((continues) => {
    /** @type {number[][]} */
    const unitOf = [];
    for (const k of range(pieces.length)) {
      unitOf.push(k && continues(k) ? unitOf[k - 1] : []);
      unitOf[k].push(k);
    }
    return unitOf;
  });
  const group = (/** @type {number} */ k) => (byWord() ? wholeWords : characters)[k];

  /** @param {number[]} chosen */
  function spell(chosen) {
    const whole =
      chosen
        .map((k) => pieces[k])
        .join("")
        .trim() || "␣";
    return whole.length > 48 ? `${whole.slice(0, 47)}…` : whole;
  }

  const [key, ranked] = [box(""), ranking(`${text.title}, ranked`, context)];
  return {
    node: box("beside", box("wide", area, key), ranked.node),
    area,
    cells,
    group,
    name: (chosen) => `“${spell(chosen)}”`,
    summary: ranked.body,
    paint(shown) {
      const { values, chosen, mean = text.mean } = shown;
      const units = [...new Set(range(cells.length).map(group))].map((members) => ({
        members,
        key: members[0],
        label: `${spell(members)} (${text.starts[members[0]] ?? members[0]})`,
        value: total(members.map((k) => values[k])) / (mean ? members.length : 1),
      }));
      // A sink, or the selection itself, would make all other tokens look blank.
      const aside = new Set([...text.sinks, ...chosen]);
      const rest = largest(
        units.filter((one) => !aside.has(one.members[0])).map((one) => one.value),
      );
      const peak = largest(units.map((one) => one.value));
      const [high, figure] = [rest ? Math.min(peak, 1.25 * rest) : peak, formatter([peak])];
      for (const { members, label, value } of units) {
        for (const k of members) {
          cells[k].style.background = shade(value / high, text.signed);
          cells[k].title = `${label}: ${figure(value)}`;
        }
      }
      key.replaceChildren(legend(high, text.signed, unit, peak > high));
      ranked.show(units, shown, text.signed);
    },
  };
}
