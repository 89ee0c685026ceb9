//! Chooses a node for each rank.

use std::collections::{BTreeMap, HashMap};

use super::api::Node;

/// What each rank needs, by Ray's names.
pub type Request = BTreeMap<String, f64>;
type Usage = HashMap<String, HashMap<String, [f64; 2]>>;

/// How many ranks fit on a node.
fn room(node: &Node, request: &Request, usage: &Usage) -> usize {
    let fits = |(name, &each): (&String, &f64)| {
        let used = usage.get(&node.node_id).and_then(|all| all.get(name)).map_or(0.0, |it| it[0]);
        let free = node.resources_total.get(name).map_or(0.0, |total| total - used);
        // Ray counts in ten-thousandths.
        let times = |amount: f64| ((amount * 1e4).round() / (each * 1e4).round()) as usize;
        // A share of a GPU comes from one GPU.
        if name == "GPU" && each < 1.0 {
            free as usize * times(1.0) + times(free.fract())
        } else {
            times(free)
        }
    };
    request.iter().map(fits).min().unwrap_or(usize::MAX)
}

/// Ranks with accelerators fill one node after another, where their links are fastest. Others
/// spread out, since each uses all cores of its node. The error is how many there is room for.
pub fn place(
    mut nodes: Vec<Node>,
    usage: &Usage,
    request: &Request,
    ranks: usize,
) -> Result<Vec<Node>, usize> {
    nodes.sort_by_cached_key(|node| {
        let label = |name: &str| node.labels.get(&format!("ray.io/tpu-{name}")).cloned();
        let worker = label("worker-id").and_then(|id| id.parse::<usize>().ok());
        (node.is_head_node, label("slice-name"), worker, node.node_ip.clone())
    });
    let rooms: Vec<_> = nodes.iter().map(|node| room(node, request, usage).min(ranks)).collect();
    let mut seats: Vec<_> =
        (0..nodes.len()).flat_map(|node| (0..rooms[node]).map(move |seat| (seat, node))).collect();
    if !request.contains_key("GPU") && !request.contains_key("TPU") {
        seats.sort();
    }
    let room = seats.len();
    let mut chosen: Vec<_> = seats.get(..ranks).ok_or(room)?.iter().map(|seat| seat.1).collect();
    chosen.sort();
    Ok(chosen.into_iter().map(|node| nodes[node].clone()).collect())
}

#[test]
fn accelerators_are_packed_cpus_are_spread_and_the_head_comes_last() {
    let node = |name: &str| Node {
        node_id: name.into(),
        node_ip: name.into(),
        is_head_node: name == "a",
        resources_total: [("CPU".into(), 4.0), ("GPU".into(), 2.0)].into(),
        labels: HashMap::new(),
    };
    let usage = [("c".into(), [("GPU".into(), [1.5, 2.0])].into())].into();
    let placed = |name: &str, each, ranks| {
        let nodes =
            place(["a", "b", "c"].map(node).into(), &usage, &[(name.into(), each)].into(), ranks);
        nodes.map(|nodes| String::from_iter(nodes.into_iter().map(|node| node.node_id)))
    };
    assert_eq!(placed("CPU", 1.0, 5).unwrap(), "bbcca");
    assert_eq!(placed("GPU", 1.0, 3).unwrap(), "bba");
    assert_eq!(placed("GPU", 0.5, 6).unwrap(), "bbbbca");
    assert_eq!(
        [placed("GPU", 0.4, 10), placed("GPU", 2.0, 3), placed("TPU", 1.0, 1)],
        [Err(9), Err(2), Err(0)]
    );
}
