//! The flame graph, as data for `flame.js`.

use super::names::Names;
use super::page::Page;
use crate::catalog::owners::Label;
use crate::job::flame::tree::{Block, Tree};
use serde_json::json;

pub(crate) fn write(page: &mut Page, tree: &Tree, lead: &str, is_differential: bool) {
    if tree.blocks.is_empty() {
        return;
    }
    page.section("Flame graph", lead);
    page.markup(
        "<div class=controls><input id=flame-search type=search placeholder='Search functions and kernels' \
         aria-label='Search the flame graph'><button id=flame-reset>Show all</button>\
         <output id=flame-matches></output><span class='dim hint'>Click a frame to zoom in.</span></div>\
         <div id=flame-box><div id=flame></div></div>",
    );
    if tree.is_pruned {
        page.caption(
            "The narrowest frames are left out, also from searches. stepscope flamegraph --folded has all.",
        );
    }
    let mut names = Names::default();
    // Seven digits place a frame to within a pixel at any zoom that is of use.
    let share = |width: f64| (width / tree.width * 1e7).round() as u64;
    let time = |time: f64| {
        if time < 1000.0 { json!((time * 1000.0).round() / 1000.0) } else { json!(time.round() as i64) }
    };
    let block = |block: &Block| {
        let place = [block.depth as u64, share(block.left), share(block.width)];
        json!([names.index(&block.name), block.owner.key(), place, block.times.map(time)])
    };
    let blocks: Vec<_> = tree.blocks.iter().map(block).collect();
    let data = json!({"blocks": blocks, "names": names.into_list(), "width": share(tree.width), "differential": is_differential});
    page.data("flame-data", &data);
}
