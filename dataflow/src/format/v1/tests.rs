//! Pins the bytes of version 1. The expected bytes are spelled out from `docs/storage.md` rather than produced by the
//! encoder, so a failure here means that a data folder written by a release would fail to open.

use super::*;
use crate::format::encoding::{decode_prefix, encode};
use crate::model::{Event, Id, Ip, Kind, OwnedRecord, Pricing, Reason, Score};
use crate::store::Keyspace;

#[track_caller]
fn assert_bytes(bytes: &[u8], expected: &str) {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, expected.split_whitespace().collect::<String>());
}

fn click() -> OwnedRecord {
    OwnedRecord::new(&Event::click(Id::Text("c"), "a", 1)).unwrap()
}

/// The packed record of `click()`, in hex.
const CLICK: &str = "00 01000163 000000000001 6100 0000000000 00 00 00 00 00 00 00 00 00 0007";

#[test]
fn a_record_with_every_field() {
    let event = Event {
        kind: Kind::Conversion,
        id: Id::Tuple("x\0y"),
        ts_ms: 0x0102_0304_0506,
        dimensions: ["a", "b", "c", "d", "E", "f"],
        price_micros: Some(258),
        pricing: Some(Pricing::Cpa),
        user_id: "u",
        ip: Some(Ip::V4([1, 2, 3, 4])),
        bot: true,
        fraud_score: Score::new(0.5),
        auction: Some(["x", "y", "z"]),
        click_id: Some(Id::Uuid([7; 16])),
        late: true,
    };
    assert_bytes(
        OwnedRecord::new(&event).unwrap().record().0,
        "03 020003780079 010203040506 610062006300640045006600 010000000000000102 03 7500 0101020304 01
         013fe0000000000000 01780079007a00 0107070707070707070707070707070707 01 000c",
    );
    assert_bytes(click().record().0, CLICK);
    for (ip, tag) in [(Ip::V6([0; 16]), 2), (Ip::Masked([0; 3]), 3), (Ip::Opaque("h"), 4)] {
        let record = OwnedRecord::new(&Event { ip: Some(ip), ..click().record().event() }).unwrap();
        assert_eq!(record.record().0[21], tag);
    }
}

#[test]
fn the_order_of_the_enums_that_are_stored_by_number() {
    fn words(all: &[impl std::fmt::Debug]) -> String {
        format!("{all:?}")
    }
    assert_eq!(words(&Kind::ALL[..6]), "[Click, Impression, Delivery, Conversion, Win, WinNotice]");
    assert_eq!(words(&Pricing::ALL[..3]), "[Cpc, Cpm, Cpa]");
    assert_eq!(words(&Reason::ALL[..6]), "[Blocked, Bot, Score, IpRate, SubnetRate, Repeat]");
    assert_eq!(words(&Keyspace::ALL[..6]), "[Events, Cells, Minutes, Hours, Days, Places]");
    assert!(Keyspace::ALL.iter().enumerate().all(|(number, keyspace)| *keyspace as usize == number));
}

#[test]
fn a_correction_with_every_kind_of_row() {
    let key = live::Key::new(Kind::Click, Id::Text("c")).unwrap();
    let actions = [live::Action::Void, live::Action::Assert(click()), live::Action::Score(Score(5))];
    let targets = [
        live::Target::Network { bits: 8, start: 9 },
        live::Target::Opaque("o".into()),
        live::Target::User("u".into()),
    ];
    let correction = live::Correction {
        actions: actions.map(|action| (key.clone(), action)).into(),
        adjustments: vec![live::Adjustment {
            minute: 2,
            dimensions: ["a", "", "", "", "", ""].map(String::from),
            clicks: -1,
            cost: Money::from_nanos(3),
        }],
        blocks: targets.map(|target| live::Block { target, from_ms: 1, to_ms: 2 }).into(),
    };
    let bytes = encode(&Correction::from(&correction));
    let (key, range, empty) =
        ("0500000000000000 0001000163", "0100000000000000 0200000000000000", "0000000000000000".repeat(5));
    let expected = format!(
        "0300000000000000 {key} 00000000 {key} 01000000 1d00000000000000 {CLICK} {key} 02000000 0500000000000000
         0100000000000000 02000000 0100000000000000 61 {empty} ffffffffffffffff 03000000000000000000000000000000
         0300000000000000 00000000 08 09000000000000000000000000000000 {range}
         01000000 0100000000000000 6f {range} 02000000 0100000000000000 75 {range}"
    );
    assert_bytes(&bytes, &expected);
    assert_eq!(live::Correction::from(decode_prefix::<Correction>(&bytes).unwrap().0), correction);
}

#[test]
fn the_values_of_a_checkpoint_and_a_batch() {
    let mut schedule = live::Schedule::default();
    schedule.set(7, live::Rules::ALL);
    let block = live::Block { target: live::Target::Network { bits: 8, start: 0 }, from_ms: 1, to_ms: 2 };
    let policy = Arc::new(Policy { schedule, blocks: BlockList::new(vec![block]) });
    let bytes = encode(&Memo::from(&live::PolicyState {
        catalog: Default::default(),
        policy: Arc::clone(&policy),
        horizon: 9,
    }));
    assert_bytes(
        &bytes,
        "0100000000000000 07000000 01 01 01cdccccccccccec3f 0164000000 01f4010000 011027
         0100000000000000 00000000 08 00000000000000000000000000000000 0100000000000000 0200000000000000
         0100000000000000 08 09000000",
    );
    assert_eq!(live::PolicyState::from(decode_prefix::<Memo>(&bytes).unwrap().0).policy, policy);

    let partitions =
        [crate::store::Partition::Ids, crate::store::Partition::Day(1), crate::store::Partition::Corrections];
    assert_bytes(&encode(&partitions.each_ref().map(Partition::from)), "00000000 0100000001000000 02000000");
    let kept = crate::store::RetentionBounds { horizon: 1, rollups: [2, 3, 4] };
    assert_bytes(&encode(&Kept::from(&kept)), "01000000 02000000 03000000 04000000");
    let records = live::Records::from_iter([click().record()]);
    assert_bytes(
        &encode(&Records::from(&records)),
        &format!("1f00000000000000 001d {CLICK} 0100000000000000"),
    );
}

#[test]
fn an_id_without_conflicts_keeps_the_bytes_of_version_1() {
    let rulings = Some(vec![(4, live::Action::Void)]);
    let known = crate::model::IdState { winner: Some(click()), rulings, versions: None };
    let expected = format!("01 1d00000000000000 {CLICK} 01 0100000000000000 0400000000000000 00000000");
    assert_bytes(&crate::format::v2::encode_id_state(&known), &expected);
}
