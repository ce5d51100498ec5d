//! Decides whether a user agent is a declared bot, from its text, a list of known crawlers and the user's overrides.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::values::is_placeholder;

/// The number of verdicts that each thread caches. A few thousand user agents account for nearly all traffic.
const REMEMBERED: usize = 4096;
/// The length of the longest user agent whose verdict is cached.
const MAX_REMEMBERED_BYTES: usize = 512;

/// Overrides for the list of known bots. Each is a substring to look for in a user agent, ignoring ASCII case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Agents {
    /// Substrings that mark a user agent as a bot, unless it also matches `humans`.
    pub bots: Vec<String>,
    /// Substrings that mark a user agent as human. They take precedence over `bots` and the list of known bots.
    pub humans: Vec<String>,
}

impl Agents {
    pub(super) fn is_bot(&self, agent: &str) -> bool {
        let has = |text: &String| {
            !text.is_empty()
                && agent.as_bytes().windows(text.len()).any(|it| it.eq_ignore_ascii_case(text.as_bytes()))
        };
        (cached_verdict(agent) || self.bots.iter().any(has)) && !self.humans.iter().any(has)
    }
}

/// Returns the verdict of [`is_declared_bot`] through a per-thread cache, which is cleared when it is full.
fn cached_verdict(agent: &str) -> bool {
    thread_local!(static VERDICTS: RefCell<HashMap<String, bool, foldhash::fast::RandomState>> = RefCell::default());
    VERDICTS.with_borrow_mut(|verdicts| {
        if let Some(&verdict) = verdicts.get(agent) {
            return verdict;
        }
        let verdict = is_declared_bot(agent);
        if verdicts.len() == REMEMBERED {
            verdicts.clear();
        }
        verdicts.extend((agent.len() <= MAX_REMEMBERED_BYTES).then(|| (agent.to_owned(), verdict)));
        verdict
    })
}

/// Returns whether a user agent declares itself a bot or is on the Crawlerdex list. For phones and browsers, only the
/// list entries that are unlikely to match a person count.
fn is_declared_bot(agent: &str) -> bool {
    // Each pattern is matched against the user agent in lower case.
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            // The agent calls itself a bot, or gives a link or an e-mail address for complaints.
            r"(?-u)bot\b|crawl|spider|\+http|\w@[\w-]+\.[a-z]{2}",
            // The agent names a phone or tablet, Apple's network library for apps, or Facebook's app.
            r"(?-u)android|iphone|ipad|\bios\b|mobile|midp|\bwap|cfnetwork|fban/",
            // The agent names a browser or a kind of device, or gives its platform in parentheses as browsers do.
            r"(?-u)mozilla|opera\b|webkit|browser|chrome|safari|firefox|\bedge|desktop|tablet|tv\b|roku|\(",
        ]
        .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
    });
    let [declares, phone, browser] = &*PATTERNS;
    // Cubot is a phone maker, and its name would match `bot\b`.
    let text = agent.to_ascii_lowercase().replace("cubot", "");
    // Internet Explorer's add-ons put their URLs in its user agent.
    let has_url =
        ["http://", "https://", "www."].iter().any(|it| text.contains(it)) && !text.contains("msie");
    if has_url || declares.is_match(&text) {
        return true;
    }
    let listed = iscrawl::crawler_info(agent);
    let mut tags = listed.iter().flat_map(|bot| &bot.tags).map(String::as_str);
    if phone.is_match(&text) {
        // Only these tags count, because the list's other entries share their names with apps and phone models.
        // Crawlers that pose as a phone add "compatible; Name" after the browser engine.
        tags.any(|tag| matches!(tag, "advertising" | "browser-automation" | "monitoring"))
            || text.split_once("webkit").is_some_and(|(_, rest)| rest.contains("compatible;"))
    } else if browser.is_match(&text) {
        // Download managers and toolbars add their library's name to the user agent of a person's browser.
        let is_browser = text.starts_with("mozilla/") && (text.contains("msie") || text.contains("gecko"));
        tags.any(|tag| !(is_browser && tag == "http-library"))
    } else {
        // An agent that names no browser or device is a program, unless it is only a hash or a placeholder.
        let is_hash = text.bytes().all(|byte| byte.is_ascii_hexdigit() || !byte.is_ascii_alphabetic())
            || (text.len() >= 22 && text.ends_with('='));
        listed.is_some() || !(is_hash || is_placeholder(&text) || text == "other")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn declared_bots_and_people() {
        let listed = Agents::default();
        for agent in [
            "Mozilla/5.0 (compatible; Googlebot/2.1)",
            "curl/8.5.0",
            "facebookexternalhit/1.1",
            "WhatsApp/2.23.20.0 A",
            "python-requests/2.31",
            "Mozilla/5.0 (KHTML, like Gecko) HeadlessChrome/120.0",
        ] {
            assert!(listed.is_bot(agent), "{agent}");
        }
        for agent in [
            "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
            "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 6.1; QQDownload 700)",
            "Dalvik/2.1.0 (Linux; U; Android 13; CUBOT X30)",
            "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) AppleWebKit/605.1.15 Mobile/21F79 [FBAN/FBIOS] Facebook",
            "Mozilla/5.0 (Linux; Android 14; wv) AppleWebKit/537.36 Chrome/126.0 Mobile Safari/537.36 WhatsApp/2.24.13.78",
            "Safari",
            "unknown",
            "9e107d9d372bb6826bd81d3542a419d6",
        ] {
            assert!(!listed.is_bot(agent), "{agent}");
        }
        let own = Agents { bots: vec!["loadtest".into()], humans: vec!["OkHttp".into()] };
        assert_eq!(
            ["Mozilla/5.0 (X11) LoadTest", "okhttp/4.9"]
                .map(|agent| (listed.is_bot(agent), own.is_bot(agent))),
            [(false, true), (true, false)]
        );
    }
}
