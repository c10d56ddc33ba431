//! Imports between modules go one way.
//!
//! A name counts as imported from the module that defines it, whoever re-exports it. A folder is one module to
//! those outside it, and its files may use what its `mod.rs` defines. A crate's root is a module like any other.

use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use stepscope_testkit::repository;
use syn::visit::{self, Visit};

/// From the crate's root, which is the empty path.
type ModulePath = Vec<String>;

/// One file. A module written inside it counts as part of it, and its tests do not count.
#[derive(Default)]
struct Module {
    children: Vec<String>,
    /// The path behind each name that a `use` brings in.
    imports: BTreeMap<String, Vec<String>>,
    globs: Vec<Vec<String>>,
    types: BTreeSet<String>,
    paths: Vec<Vec<String>>,
}

impl Module {
    fn add_import(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, path) = match tree {
            syn::UseTree::Path(path) => return self.add_import(&with(&path.ident), &path.tree),
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_import(prefix, tree));
            }
            syn::UseTree::Glob(_) => {
                self.globs.push(prefix.to_vec());
                return self.paths.push(prefix.to_vec());
            }
            syn::UseTree::Name(name) if name.ident == "self" => {
                (prefix[prefix.len() - 1].clone(), prefix.to_vec())
            }
            syn::UseTree::Name(name) => (name.ident.to_string(), with(&name.ident)),
            syn::UseTree::Rename(name) => (name.rename.to_string(), with(&name.ident)),
        };
        self.paths.push(path.clone());
        self.imports.insert(name, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if module.content.is_none() {
            self.children.push(module.ident.to_string());
        }
    }

    fn visit_item_use(&mut self, import: &syn::ItemUse) {
        self.add_import(&[], &import.tree);
    }

    fn visit_item(&mut self, item: &syn::Item) {
        if let syn::Item::Struct(syn::ItemStruct { ident, .. })
        | syn::Item::Enum(syn::ItemEnum { ident, .. }) = item
        {
            self.types.insert(ident.to_string());
        }
        visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    /// `folder` holds the files of the module's children.
    fn read(&mut self, path: ModulePath, file: &Path, folder: &Path) {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap());
        for name in &module.children {
            let files = [folder.join(name).with_extension("rs"), folder.join(name).join("mod.rs")];
            let file = files.iter().find(|file| file.exists());
            let file =
                file.unwrap_or_else(|| panic!("{name} is not in {folder:?}: share a crate, not a #[path]"));
            self.read([&path[..], std::slice::from_ref(name)].concat(), file, &folder.join(name));
        }
        self.0.insert(path, module);
    }

    /// The module that defines what `path` names in the module `from`, unless that is another crate's.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let (module, first) = (&self.0[from], path.first()?);
        let is_imported = module.imports.get(first).is_some_and(|import| import[0] != *first);
        let is_ours =
            ["crate", "super", "self"].contains(&&**first) || module.children.contains(first) || is_imported;
        is_ours.then(|| self.follow(from, path))?
    }

    fn follow(&self, from: &[String], path: &[String]) -> Option<ModulePath> {
        let Some((first, rest)) = path.split_first() else { return Some(from.to_vec()) };
        let (module, child) = (&self.0[from], [from, &path[..1]].concat());
        match (first.as_str(), module.imports.get(first)) {
            ("crate", _) => self.follow(&[], rest),
            ("super", _) => self.follow(from.split_last()?.1, rest),
            ("self", _) => self.follow(from, rest),
            _ if self.0.contains_key(&child) => self.follow(&child, rest),
            (_, Some(import)) => self.resolve(from, &[import, rest].concat()),
            (_, None) => {
                let has_it = |other: &ModulePath| {
                    self.0[other].imports.contains_key(first) || self.0[other].types.contains(first)
                };
                let source = module.globs.iter().filter_map(|glob| self.resolve(from, glob)).find(has_it);
                source
                    .filter(|source| source != from)
                    .map_or(Some(from.to_vec()), |source| self.follow(&source, path))
            }
        }
    }

    /// Each import that is part of a cycle, in words.
    fn cycles(&self) -> BTreeSet<String> {
        let mut edges = BTreeMap::<(ModulePath, ModulePath), BTreeSet<String>>::new();
        for (from, module) in &self.0 {
            for (path, to) in module.paths.iter().filter_map(|path| Some((path, self.resolve(from, path)?))) {
                let shared = from.iter().zip(&to).take_while(|(one, other)| one == other).count();
                let [source, target] = [from, &to].map(|end| end[..end.len().min(shared + 1)].to_vec());
                if source != target && (target.is_empty() || !from.starts_with(&target)) {
                    let words = format!("crate::{} uses {}", from.join("::"), path.join("::"));
                    edges.entry((source, target)).or_default().insert(words);
                }
            }
        }
        // A module is one node to its children, and another to its siblings.
        let folder = |(source, target): &(ModulePath, ModulePath)| source.len().max(target.len());
        let leads_back = |edge: &(ModulePath, ModulePath)| {
            let (mut reached, mut count) = (BTreeSet::from([&edge.1]), 0);
            while std::mem::replace(&mut count, reached.len()) < count {
                let next =
                    edges.keys().filter(|next| folder(next) == folder(edge) && reached.contains(&next.0));
                reached.extend(next.map(|(_, target)| target).collect::<Vec<_>>());
            }
            reached.contains(&edge.0)
        };
        edges.iter().filter(|(edge, _)| leads_back(edge)).flat_map(|(_, words)| words.clone()).collect()
    }
}

fn cycles_of(root: &Path) -> BTreeSet<String> {
    let mut modules = Crate::default();
    modules.read(Vec::new(), root, root.parent().unwrap());
    modules.cycles()
}

/// The root file of each library and program of a workspace's members.
fn roots(workspace: PathBuf) -> Vec<PathBuf> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(workspace).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let targets = packages.iter().flat_map(|package| package["targets"].as_array().unwrap());
    let is_for_development = |target: &Value| target["kind"][0] == "test" || target["kind"][0] == "bench";
    let kept = targets.filter(|target| !is_for_development(target));
    kept.map(|target| target["src_path"].as_str().unwrap().into()).collect()
}

#[test]
fn no_crate_has_a_cycle_of_modules() {
    let roots = [repository(), repository().join("tracer-ebpf")].map(roots).concat();
    for known in ["shim/sim/cuda/src/lib.rs", "tracer-ebpf/src/main.rs"] {
        assert!(roots.iter().any(|root| root.ends_with(known)), "{roots:?}");
    }
    let found = roots.iter().map(|root| (root, cycles_of(root)));
    let found: BTreeMap<_, _> = found.filter(|(_, imports)| !imports.is_empty()).collect();
    assert!(found.is_empty(), "these imports are parts of cycles: {found:#?}");
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("outer")).unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("lib.rs", "mod leaf; mod outer; pub use leaf::Leaf;");
    write("outer/mod.rs", "mod inner; pub struct Outer;");
    write("outer/inner.rs", "use crate::Leaf; use std::fmt;");
    write("leaf.rs", "pub struct Leaf;");
    assert!(cycles_of(&folder.path().join("lib.rs")).is_empty());

    write("leaf.rs", "pub struct Leaf(crate::outer::Outer);");
    let expected = ["crate::leaf uses crate::outer::Outer", "crate::outer::inner uses crate::Leaf"];
    assert_eq!(cycles_of(&folder.path().join("lib.rs")), expected.map(String::from).into());
}
