//! Reads the code of a currency, and the sign of one on an amount.

use std::borrow::Cow;

/// The codes of ISO 4217 in order, with those that have been withdrawn since about 2015.
const CODES: &str = "AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BOV BRL BSD BTN BWP \
    BYN BYR BZD CAD CDF CHE CHF CHW CLF CLP CNY COP COU CRC CUC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP \
    GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD \
    KZT LAK LBP LKR LRD LSL LTL LYD MAD MDL MGA MKD MMK MNT MOP MRO MRU MUR MVR MWK MXN MXV MYR MZN NAD NGN NIO NOK NPR \
    NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SLL SOS SRD SSP STD STN SVC \
    SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD USN UYI UYU UYW UZS VED VEF VES VND VUV WST XAF XAG XAU XCD \
    XCG XDR XOF XPD XPF XPT XSU XUA YER ZAR ZMW ZWG ZWL ";

/// The signs that may stand on an amount. A dollar sign names no currency, because many have it.
const SIGNS: [(char, &str); 3] = [('€', "EUR"), ('£', "GBP"), ('$', "")];

/// Why a text is no currency.
pub(crate) const UNKNOWN_CURRENCY: &str = "is not a currency of ISO 4217, such as EUR or USD";

/// Returns the code that `text` spells, in any case or as the sign `€` or `£`.
pub fn parse_currency(text: &str) -> Option<&'static str> {
    if let Some((_, code)) = SIGNS.iter().find(|(sign, code)| text.chars().eq([*sign]) && !code.is_empty()) {
        return Some(code);
    }
    let code = <[u8; 3]>::try_from(text.as_bytes()).ok()?.map(|byte| byte.to_ascii_uppercase());
    let index = CODES.as_bytes().as_chunks::<4>().0.binary_search_by(|it| it[..3].cmp(&code)).ok()?;
    Some(&CODES[index * 4..][..3])
}

/// Returns an amount without the sign of its currency, and the code that the sign stands for, which may be empty.
#[inline]
pub(super) fn split_sign(text: &str) -> (Cow<'_, str>, &'static str) {
    if matches!(text.as_bytes(), [b'0'..=b'9', .., b'0'..=b'9'] | []) {
        return (text.into(), "");
    }
    let strip = |&(sign, code): &(char, &'static str)| {
        let negative = text
            .strip_prefix('-')
            .and_then(|it| it.strip_prefix(sign))
            .map(|it| format!("-{}", it.trim()).into());
        Some((
            text.strip_prefix(sign).or(text.strip_suffix(sign)).map(|it| it.trim().into()).or(negative)?,
            code,
        ))
    };
    SIGNS.iter().find_map(strip).unwrap_or((text.into(), ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_found() {
        assert!(CODES.split_whitespace().all(|code| parse_currency(&code.to_lowercase()) == Some(code)));
        assert_eq!(["€", "$", "EURO", "ABC"].map(parse_currency), [Some("EUR"), None, None, None]);
    }
}
