//! Makes room in nginx's hash tables for the snippet's variables and maps.

use bstr::ByteSlice;

use super::blocks::Block;
use super::sources::Sources;

const BUCKET_SIZE: &str = "variables_hash_bucket_size";
/// nginx's default. Two names as long as ours do not fit into it.
const SMALL_BUCKET: u32 = 64;
/// A bucket of this size has room to spare.
const LARGE_BUCKET: u32 = 1024;
/// The least that each of these may be.
const MAX_SIZES: [(&str, u32); 2] = [("variables_hash_max_size", 1024), ("map_hash_max_size", 64)];

/// Each may be set only once, so the site's own are raised where they stand.
/// Returns the line to add to `http`, if one is needed.
pub fn widen(http: &Block, sources: &mut Sources) -> Option<String> {
    for (name, least) in MAX_SIZES {
        raise(http, name, |size| size.max(least), sources);
    }
    let doubled = |size: u32| if size < LARGE_BUCKET { 2 * size.max(SMALL_BUCKET) } else { size };
    raise(http, BUCKET_SIZE, doubled, sources);
    http.all(BUCKET_SIZE).next().is_none().then(|| format!("{BUCKET_SIZE} {};", 2 * SMALL_BUCKET))
}

fn raise(http: &Block, name: &str, raised: impl Fn(u32) -> u32, sources: &mut Sources) {
    for directive in http.all(name) {
        let [word] = directive.arguments() else { continue };
        let size = word.to_str().ok().and_then(|digits| digits.parse().ok());
        if let Some(size) = size.filter(|&size| raised(size) != size) {
            sources.replace(directive.file, word.span.clone(), raised(size).to_string().as_bytes());
        }
    }
}
