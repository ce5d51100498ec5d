//! Reads a list of networks, as providers of data centers publish them.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use clicktally_dataflow::Networks;

/// The most bytes in a list, and the most networks.
const MAX_BYTES: u64 = 64 << 20;
const MAX_NETWORKS: usize = 1_000_000;

/// Returns the first and the last address of each network in a file. An error is a message for the user.
///
/// A line of text starts with addresses and networks. Exactly two addresses are the ends of a range, or an address and
/// its mask. In JSON, every string that is an address or a network counts, and an object may hold the ends of a range.
pub fn read_networks(path: &Path) -> Result<Vec<(u128, u128)>, String> {
    let mut text = String::new();
    let decoded = |file| {
        encoding_rs_io::DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(file)
    };
    let read = std::fs::File::open(path)
        .and_then(|file| decoded(file).take(MAX_BYTES + 1).read_to_string(&mut text));
    let ranges = match read.map_err(|error| error.to_string())? as u64 {
        size_bytes if size_bytes > MAX_BYTES => return Err(format!("it is over {} MiB", MAX_BYTES >> 20)),
        _ if text.trim_start().starts_with(['{', '[']) => {
            let mut ranges = Vec::new();
            for value in serde_json::Deserializer::from_str(&text).into_iter() {
                add_strings(&value.map_err(|error| error.to_string())?, &mut ranges);
            }
            ranges
        }
        _ => from_lines(&text)?,
    };
    match ranges.len() {
        0 => Err("it lists no network; give one on each line, such as 203.0.113.0/24".into()),
        1..=MAX_NETWORKS => Ok(ranges),
        _ => Err(format!("it lists over {MAX_NETWORKS} networks")),
    }
}

fn add_strings(value: &serde_json::Value, ranges: &mut Vec<(u128, u128)>) {
    let end = |words: [&str; 3]| {
        let mut members = value.as_object()?.iter();
        members
            .find(|(name, it)| {
                words.iter().any(|word| name.to_lowercase().contains(word))
                    && it.as_str().is_some_and(is_address)
            })?
            .1
            .as_str()
    };
    let ends = end(["start", "first", "from"]).zip(end(["end", "last", "to"]));
    ranges.extend(ends.and_then(|(first, last)| range_of(first, last)));
    ranges.extend(value.as_str().and_then(Networks::parse_range));
    let members = value.as_object().into_iter().flat_map(|it| it.values());
    value.as_array().into_iter().flatten().chain(members).for_each(|inner| add_strings(inner, ranges));
}

fn from_lines(text: &str) -> Result<Vec<(u128, u128)>, String> {
    let lines = text
        .lines()
        .flat_map(|line| line.split('\r'))
        .map(|line| line.split('#').next().unwrap_or(line).trim());
    let mut ranges = Vec::new();
    for (index, (number, line)) in (1..).zip(lines).filter(|(_, line)| !line.is_empty()).enumerate() {
        let cells =
            Vec::from_iter(line.split([',', ';', '\t', ' ', '"']).filter(|it| !["", "-"].contains(it)));
        let listed = Vec::from_iter(cells.iter().map_while(|cell| Networks::parse_range(cell)));
        let is_header = index == 0 && !cells.iter().any(|cell| cell.contains(['.', ':']));
        match cells[..listed.len()] {
            [] if is_header || cells.is_empty() => {}
            [] => return Err(format!("line {number} does not start with an address, a network such as 203.0.113.0/24, or a range")),
            [first, last] if is_address(first) && is_address(last) => ranges.push(range_of(first, last).ok_or(format!(
                "line {number} has two addresses that are no range of a likely size; put each on its own line, or write {first}-{last}"
            ))?),
            _ => ranges.extend(listed),
        }
    }
    Ok(ranges)
}

fn is_address(text: &str) -> bool {
    text.parse::<IpAddr>().is_ok()
}

/// Returns the network of an address and its mask, or the range between two addresses. A range that is wider than a /8 of
/// IPv4 or a /16 of IPv6 is more likely to be two unrelated addresses.
fn range_of(first: &str, last: &str) -> Option<(u128, u128)> {
    let mask = last.parse().map(Ipv4Addr::to_bits).ok();
    if let Some(mask) = mask.filter(|it| it.leading_ones() >= 8 && it.leading_ones() == it.count_ones()) {
        return Networks::parse_range(&format!("{first}/{}", mask.count_ones()));
    }
    Networks::parse_range(&format!("{first}-{last}"))
        .filter(|(first, last)| last - first < 1 << if mask.is_some() { 24 } else { 112 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_is_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read_networks(file.path()).map(Networks::new)
        };
        let plain = "10.0.0.0/24\n2001:db8::/32\n";
        let utf_16 = Vec::from_iter(format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes));
        for other in [
            &b"\xef\xbb\xbfcidr,name\r\n\"10.0.0.0/24\",caf\xe9\r\n\r\n2001:DB8::/32,b\r\n"[..],
            b"# ours\r10.0.0.0 - 10.0.0.255 # a range\r 2001:db8::/32",
            b"10.0.0.0,10.0.0.255,a\n2001:db8::/32;b",
            br#"{"date": "2026-01-01", "prefixes": [{"ip_prefix": "10.0.0.0/24"}, {"v6": "2001:db8::/32"}]}"#,
            b"10.0.0.0 255.255.255.0\n2001:db8::/32",
            b"10.0.0.0/24, 2001:db8::/32",
            b"{\"start_ip\": \"10.0.0.0\", \"end_ip\": \"10.0.0.255\"}\n{\"cidr\": \"2001:db8::/32\"}",
            &utf_16,
        ] {
            assert_eq!(read(other).unwrap(), read(plain.as_bytes()).unwrap());
        }
        assert!(read(b"10.0.0.0/33\n").unwrap_err().contains("line 1"));
        assert!(read(b"10.0.0.0/8\namazon\n").unwrap_err().contains("line 2"));
        assert_eq!(read(b"9.0.0.1 203.0.113.200 198.51.100.9").unwrap().ranges().len(), 3);
        assert!(read(b"9.0.0.1 203.0.113.200").unwrap_err().contains("no range of a likely size"));
        assert!(read(b"# nothing\n").unwrap_err().contains("no network"));
    }
}
