// Says that a selection has no clicks, and leads to the last day that has some.

import { html } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { filters, zone } from "../lib/selection.js";
import { url } from "../lib/url.js";
import { instant, localDate, shiftDate } from "../lib/zones.js";
import { Failure, Note } from "./panel.js";
import { fixedRange } from "./selection-bar.js";

export function NoClicks() {
  const { data, error } = useQuery([filters(), zone()], async (get) => {
    // Days in UTC come from the rollups, so only the last of them has to be read in the zone.
    const day = (await get("counts", [...filters(), ["from", "2000-01-01"], ["step", "1d"]])).rows.at(-1)?.time;
    return day ? get("counts", [...filters(), ["from", day], ["step", "1d"], ["tz", zone()]]) : { rows: [] };
  });
  const time = data?.rows.at(-1)?.time;
  const day = time && localDate(Date.parse(time), zone());
  const link = () => url({ ...fixedRange(instant(day, zone()), instant(shiftDate(day, 1), zone())), page: null });
  return html`
    <${Note}>There are no clicks in this range${data && !day && (filters().length > 0 ? ", and none has ever matched these filters" : ", or in any other")}.<//>
    ${error && html`<${Failure} error=${error} />`}
    ${day && html`<p><a href=${link()}>Show ${day}, the last day with clicks</a></p>`}`;
}
