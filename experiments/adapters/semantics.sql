-- What an engine must show after each epoch, in standard SQL. Texts compare by their UTF-8 bytes.
--
-- The table `input` has one row for each line that the engine has been sent so far:
--   op            'click', or the corrections 'void' and 'assert'. An epoch has at most one correction for an id.
--   epoch         the number of the line's epoch
--   click_id, ad_id, country, user_id, ip      texts. An empty user_id or ip is unknown.
--   ts            the time of the click, in Unix milliseconds
--   price_micros  its price, in millionths
-- A void has only op, epoch and click_id that matter.

-- For each id, the latest correction decides. Without one, the least copy wins, whichever came first.
CREATE VIEW counted AS
SELECT click_id, ts, ad_id, country, price_micros, user_id, ip, ts - MOD(ts, 60000) AS minute_start
FROM (
    SELECT input.*, ROW_NUMBER() OVER (
        PARTITION BY click_id
        ORDER BY CASE WHEN op = 'click' THEN 0 ELSE -epoch END, ts, ad_id, country, price_micros, user_id, ip
    ) AS place
    FROM input
) AS ranked
WHERE place = 1 AND op <> 'void';

-- In each view, the last column is a row's value and the others are its key. A row whose value is 0 is left out.
CREATE VIEW counts AS
SELECT ad_id, country, minute_start, COUNT(*) AS clicks FROM counted GROUP BY ad_id, country, minute_start;

CREATE VIEW cost AS
SELECT ad_id, minute_start, SUM(price_micros) AS micros FROM counted GROUP BY ad_id, minute_start;

CREATE VIEW top AS
SELECT place, ad_id, clicks
FROM (
    SELECT ROW_NUMBER() OVER (ORDER BY COUNT(*) DESC, ad_id) AS place, ad_id, COUNT(*) AS clicks
    FROM counted GROUP BY ad_id
) AS ranked
WHERE place <= 10;

-- A click is invalid if its address has 8 or more clicks on its ad in its minute, or else if its user clicked its ad at most
-- 10 seconds earlier. Invalid clicks count towards both rules.
CREATE VIEW validity AS
SELECT ad_id, reason, minute_start, COUNT(*) AS clicks
FROM (
    SELECT ad_id, minute_start, CASE
        WHEN ip <> '' AND COUNT(*) OVER (PARTITION BY ad_id, minute_start, ip) >= 8 THEN 'ip_rate'
        WHEN user_id <> '' AND ts - LAG(ts) OVER (PARTITION BY ad_id, user_id ORDER BY ts, click_id) <= 10000 THEN 'repeat'
        ELSE ''
    END AS reason
    FROM counted
) AS judged
GROUP BY ad_id, reason, minute_start;
