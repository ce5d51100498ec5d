//! Reads a list of networks, as providers of data centers publish them.

use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use clicktally_dataflow::Networks;

/// The most bytes in a list, and the most networks.
const MAX_BYTES: u64 = 64 << 20;
const MAX_NETWORKS: usize = 1_000_000;

/// Returns the first and the last address of each network in a file. An error is a message for the user.
///
/// A line of text starts with an address, a network, or the two ends of a range. In JSON, every string that is an
/// address or a network counts.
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
            add_strings(&serde_json::from_str(&text).map_err(|error| error.to_string())?, &mut ranges);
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
        let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
        let range = match cells[..] {
            [first, last, ..] if is_address(first) && is_address(last) => {
                Networks::parse_range(&format!("{first}-{last}"))
            }
            [first, ..] => Networks::parse_range(first),
            [] => continue,
        };
        let is_header = index == 0 && !cells.iter().any(|cell| cell.contains(['.', ':']));
        match range {
            None if !is_header => {
                return Err(format!(
                    "line {number} does not start with an address, a network such as 203.0.113.0/24, or a range"
                ));
            }
            range => ranges.extend(range),
        }
    }
    Ok(ranges)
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
            &utf_16,
        ] {
            assert_eq!(read(other).unwrap(), read(plain.as_bytes()).unwrap());
        }
        assert!(read(b"10.0.0.0/33\n").unwrap_err().contains("line 1"));
        assert!(read(b"10.0.0.0/8\namazon\n").unwrap_err().contains("line 2"));
        assert!(read(b"# nothing\n").unwrap_err().contains("no network"));
    }
}
