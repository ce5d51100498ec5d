//! Maps the items of a sequence on several threads, and consumes the results in order.

use crossbeam_channel::bounded;
use parking_lot::Mutex;

/// Maps `items` on `threads` new threads, and passes the results to `consume` on this one until that fails. At most
/// `ahead` results wait for their turn.
///
/// The threads take turns at pulling an item, and each maps the item that it pulled, which is then still in its cache.
pub fn map_in_order<T, U: Send, E>(
    items: impl Iterator<Item = T> + Send,
    (threads, ahead): (usize, usize),
    map: impl Fn(T) -> U + Sync,
    consume: impl FnMut(U) -> Result<(), E>,
) -> Result<(), E> {
    let ((order_sender, order), items) = (bounded(ahead.max(threads * 2)), Mutex::new(items.fuse()));
    std::thread::scope(|scope| {
        for order_sender in std::iter::repeat_n(order_sender, threads) {
            let (items, map) = (&items, &map);
            scope.spawn(move || {
                loop {
                    let ((result_sender, result), mut items) = (bounded(1), items.lock());
                    // A failed send means that the consumer has stopped.
                    let Some(item) = order_sender.send(result).ok().and_then(|()| items.next()) else {
                        return;
                    };
                    drop(items);
                    drop(result_sender.send(map(item)));
                }
            });
        }
        // A result is missing at the end of the items, or if a thread panicked, which the scope propagates.
        order.into_iter().map_while(|result| result.recv().ok()).try_for_each(consume)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order_and_an_error_stops_endless_items() {
        let mut seen = Vec::new();
        let outcome = map_in_order(
            0..1000,
            (3, 1),
            |item| item * 2,
            |result| {
                seen.push(result);
                Ok::<_, ()>(())
            },
        );
        assert_eq!((outcome, seen), (Ok(()), Vec::from_iter((0..2000).step_by(2))));
        assert_eq!(
            map_in_order(0.., (3, 8), |item| item, |it| if it < 50 { Ok(()) } else { Err(it) }),
            Err(50)
        );
    }
}
