//! Which user agents are declared bots.

use std::cell::RefCell;
use std::collections::HashMap;

/// How many verdicts each thread remembers. A few thousand user agents make nearly all traffic.
const REMEMBERED: usize = 4096;
const MAX_REMEMBERED_BYTES: usize = 512;

/// Exceptions to the list of known bots: texts that are looked for in a user agent, in either case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Agents {
    /// A user agent with one of these is a bot,
    pub bots: Vec<String>,
    /// unless it has one of these: then it never is.
    pub humans: Vec<String>,
}

impl Agents {
    pub(super) fn is_bot(&self, agent: &str) -> bool {
        let has = |text: &String| {
            !text.is_empty()
                && agent.as_bytes().windows(text.len()).any(|it| it.eq_ignore_ascii_case(text.as_bytes()))
        };
        (is_listed(agent) || self.bots.iter().any(has)) && !self.humans.iter().any(has)
    }
}

fn is_listed(agent: &str) -> bool {
    thread_local!(static VERDICTS: RefCell<HashMap<String, bool, foldhash::fast::RandomState>> = RefCell::default());
    VERDICTS.with_borrow_mut(|verdicts| {
        if let Some(&verdict) = verdicts.get(agent) {
            return verdict;
        }
        // Download managers and toolbars add their library's name to the user agent of a person's browser.
        let is_browser =
            agent.starts_with("Mozilla/") && ["MSIE", "Gecko"].iter().any(|engine| agent.contains(engine));
        let verdict =
            iscrawl::crawler_info(agent).is_some_and(|bot| !(is_browser && bot.tags == ["http-library"]));
        if verdicts.len() == REMEMBERED {
            verdicts.clear();
        }
        verdicts.extend((agent.len() <= MAX_REMEMBERED_BYTES).then(|| (agent.to_owned(), verdict)));
        verdict
    })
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
            "python-requests/2.31",
            "Mozilla/5.0 (KHTML, like Gecko) HeadlessChrome/120.0",
        ] {
            assert!(listed.is_bot(agent), "{agent}");
        }
        for agent in [
            "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0.0.0 Safari/537.36",
            "Mozilla/4.0 (compatible; MSIE 8.0; Windows NT 6.1; QQDownload 700)",
            "Dalvik/2.1.0 (Linux; U; Android 13; CUBOT X30)",
        ] {
            assert!(!listed.is_bot(agent), "{agent}");
        }
        let own = Agents { bots: vec!["loadtest".into()], humans: vec!["OkHttp".into()] };
        assert_eq!(
            ["Our LoadTest", "okhttp/4.9"].map(|agent| (listed.is_bot(agent), own.is_bot(agent))),
            [(false, true), (true, false)]
        );
    }
}
