//! Names the scopes. The blocks that one included text gives several servers share a scope where the
//! same rules apply in them, so that they can go on sharing the file.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use ratelimitly_config::syntax::{Directive, Document};

use super::blocks::{Block, Blocks};

/// The names so far, and the last number that each stem has had.
#[derive(Default)]
struct Names {
    taken: HashSet<String>,
    numbers: HashMap<String, usize>,
}

/// A name for each block that is to have a scope of its own, by its index. Those are the blocks that
/// `need_one`, and any in a shared file whose handler for `phase` would otherwise name its server's.
/// `rules` gives the directives that apply in a block.
pub fn choose<'a>(
    document: &Document,
    blocks: &Blocks<'a>,
    phase: &str,
    need_one: impl Fn(&Block<'a>) -> bool,
    rules: impl Fn(&Block<'a>) -> Vec<&'a Directive>,
) -> HashMap<usize, String> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for block in blocks.iter().filter(|block| need_one(block) || block.handler(phase).is_some()) {
        let place = (&document.files[block.head.file].path, block.head.span.start);
        let words = |rule: &'a Directive| rule.words.iter().map(|word| &word[..]).collect();
        let rules: Vec<Vec<_>> = rules(block).into_iter().map(words).collect();
        if !rules.is_empty() {
            groups.entry((place, rules)).or_default().push(block);
        }
    }
    let (mut names, mut chosen) = (Names::default(), HashMap::new());
    for group in groups.values().filter(|group| group.len() > 1 || need_one(group[0])) {
        let server = server_name(blocks, group[0]);
        let is_one_server = group.iter().all(|block| server_name(blocks, block) == server);
        let name = names.fresh(stem(if is_one_server { server } else { b"" }, group[0]));
        chosen.extend(group.iter().map(|block| (block.index, name.clone())));
    }
    chosen
}

fn server_name<'a>(blocks: &Blocks<'a>, block: &Block<'a>) -> &'a [u8] {
    let names = blocks.outwards(block).find_map(|block| block.all("server_name").next());
    names.and_then(|names| names.arguments().first()).map_or(&[], |name| name)
}

/// A name that means something in metrics, such as `example_com_api`.
fn stem(server: &[u8], block: &Block) -> String {
    const MAX_WORDS: usize = 6;
    const MAX_WORD: usize = 16;
    let path =
        block.location().map_or(&[][..], |(_, path)| if path == b"/" { b"root" } else { path });
    let words =
        [server, path].into_iter().flat_map(|text| text.split(|b| !b.is_ascii_alphanumeric()));
    let words = words.filter(|word| (1..=MAX_WORD).contains(&word.len())).take(MAX_WORDS);
    let stem = words.map(String::from_utf8_lossy).collect::<Vec<_>>().join("_");
    if stem.is_empty() { String::from_utf8_lossy(block.head.name()).into() } else { stem }
}

impl Names {
    fn fresh(&mut self, stem: String) -> String {
        let number = self.numbers.entry(stem.clone()).or_insert(1);
        let mut name = stem.clone();
        while !self.taken.insert(name.clone()) {
            *number += 1;
            name = format!("{stem}_{number}");
        }
        name
    }
}
