//! The names of the device's files, and following a path among them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use libc::{ENOENT, ENOTDIR};

use super::ErrnoResult;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    Directory,
    /// A file of sysfs.
    Attribute,
    /// A character device, with its number.
    Device(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Absolute, and in its shortest spelling.
    pub path: String,
    pub kind: NodeKind,
}

impl Node {
    /// A number that is the same in every process, and fits a timestamp of any file system.
    pub fn number(&self) -> u32 {
        match self.kind {
            NodeKind::Device(number) => number,
            _ => BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.path) as u32 >> 1,
        }
    }

    pub fn name(&self) -> &str {
        split(&self.path).1
    }
}

/// The directory and the last component of an absolute path.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or_default()
}

/// What a path names. `None` is an unused name in an emulated directory.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry(pub ErrnoResult<Option<Node>>);

impl Entry {
    pub fn existing(self) -> ErrnoResult<Node> {
        self.0?.ok_or(ENOENT)
    }

    pub fn directory(self) -> ErrnoResult<Node> {
        Some(self.existing()?).filter(|node| node.kind == NodeKind::Directory).ok_or(ENOTDIR)
    }
}

/// Where a path ends.
#[derive(Debug, PartialEq, Eq)]
pub enum WalkEnd {
    Inside(Entry),
    /// The path has left the tree through `..`. This is the equivalent absolute path.
    Outside(Vec<u8>),
}

pub struct Tree(BTreeMap<String, NodeKind>);

impl Tree {
    /// The files, with every directory between them and the nearest one that `is_real`.
    pub fn new(files: impl Iterator<Item = (String, NodeKind)>, is_real: fn(&str) -> bool) -> Self {
        let mut nodes = BTreeMap::new();
        for (path, kind) in files {
            let ancestors = std::iter::successors(Some(split(&path).0), |it| Some(split(it).0));
            for directory in ancestors.take_while(|it| !it.is_empty() && !is_real(it)) {
                nodes.insert(directory.into(), NodeKind::Directory);
            }
            nodes.insert(path, kind);
        }
        Self(nodes)
    }

    pub fn get(&self, path: &str) -> Option<Node> {
        self.0.get(path).map(|&kind| Node { path: path.into(), kind })
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        self.0.iter().map(|(path, &kind)| Node { path: path.clone(), kind })
    }

    pub fn children(&self, directory: &str) -> impl Iterator<Item = Node> {
        // `0` follows `/` in ASCII.
        let below = self.0.range(format!("{directory}/")..format!("{directory}0"));
        let children = below.filter(move |(path, _)| split(path).0 == directory);
        children.map(|(path, &kind)| Node { path: path.clone(), kind })
    }

    /// Follows `path` from an emulated directory, or from a real one if its first component is emulated.
    pub fn walk(&self, start: &str, path: &[u8]) -> WalkEnd {
        let inside = |outcome| WalkEnd::Inside(Entry(outcome));
        let mut at = Node { path: start.into(), kind: NodeKind::Directory };
        let mut end = 0;
        for name in path.split(|&byte| byte == b'/') {
            let rest = &path[end + name.len()..];
            end += name.len() + 1;
            at = match name {
                _ if at.kind != NodeKind::Directory => return inside(Err(ENOTDIR)),
                b"" | b"." => at,
                b".." => {
                    let parent = split(&at.path).0;
                    match self.get(parent) {
                        Some(parent) => parent,
                        None => return WalkEnd::Outside([parent.as_bytes(), rest].concat()),
                    }
                }
                _ => match self.get(&format!("{}/{}", at.path, String::from_utf8_lossy(name))) {
                    Some(child) => child,
                    None if rest.iter().all(|&byte| byte == b'/') => return inside(Ok(None)),
                    None => return inside(Err(ENOENT)),
                },
            };
        }
        inside(Ok(Some(at)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree() -> Tree {
        let files = ["/real/top/a/file", "/real/top/a-b", "/real/top/a0"];
        Tree::new(files.into_iter().map(|it| (it.into(), NodeKind::Attribute)), |it| it == "/real")
    }

    #[test]
    fn a_path_is_followed_as_the_kernel_would() {
        let tree = tree();
        let found = |path| WalkEnd::Inside(Entry(Ok(tree.get(path))));
        let refused = |errno| WalkEnd::Inside(Entry(Err(errno)));
        for (path, destination) in [
            ("top//a/./../a/file", found("/real/top/a/file")),
            ("top/a/", found("/real/top/a")),
            ("top/free/", WalkEnd::Inside(Entry(Ok(None)))),
            ("top/free/..", refused(ENOENT)),
            ("top/a/file/", refused(ENOTDIR)),
            ("top/a/file/..", refused(ENOTDIR)),
            ("top/a/../..", WalkEnd::Outside(b"/real".into())),
            ("top/../other/", WalkEnd::Outside(b"/real/other/".into())),
        ] {
            assert_eq!(tree.walk("/real", path.as_bytes()), destination, "{path}");
        }
    }

    #[test]
    fn a_directory_lists_only_its_own_children() {
        let names =
            |path| tree().children(path).map(|it| it.name().into()).collect::<Vec<String>>();
        assert_eq!(names("/real/top"), ["a", "a-b", "a0"]);
        assert_eq!(names("/real/top/a"), ["file"]);
    }
}
