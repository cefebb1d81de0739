//! The public Rust API, against its record in `tests/public-api.txt`. A line that goes from that breaks someone's program.
//!
//! All that is internal is at most `pub(crate)`, so the API is what the public modules' files call `pub`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use quote::{ToTokens, quote};
use syn::{Attribute, Fields, FnArg, ImplItem, Item, Signature, TraitItem, Visibility};

/// Each public module, and the files or folders that hold it. A file belongs to the first that has it.
const MODULES: [(&str, &[&str]); 5] = [
    ("blocking", &["api/blocking.rs"]),
    ("extend", &["api/extend"]),
    ("mask", &["mask"]),
    ("testing", &["testing"]),
    ("tidegate", &["api", "error.rs", "lib.rs"]),
];

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn text(tokens: impl ToTokens) -> String {
    let mut text = tokens.into_token_stream().to_string();
    for (spaced, tight) in [
        (" ,", ","),
        (" :: ", "::"),
        (" <", "<"),
        ("< ", "<"),
        (" >", ">"),
        ("& ", "&"),
        (" (", "("),
        (" :", ":"),
        ("->(", "-> ("),
    ] {
        text = text.replace(spaced, tight);
    }
    text
}

/// The names of parameters are no part of it.
fn signature(Signature { constness, asyncness, ident, generics, inputs, output, .. }: &Signature) -> String {
    let types = inputs.iter().map(|input| match input {
        FnArg::Receiver(receiver) => receiver.ty.to_token_stream(),
        FnArg::Typed(typed) => typed.ty.to_token_stream(),
    });
    let bounds = &generics.where_clause;
    text(quote!(#constness #asyncness fn #ident #generics (#(#types),*) #output #bounds))
}

/// What a type derives, and whether it may grow.
fn traits(attributes: &[Attribute]) -> Vec<String> {
    let mut traits = Vec::new();
    for attribute in attributes {
        if attribute.path().is_ident("derive") {
            let list = attribute.meta.require_list().unwrap();
            traits.extend(text(&list.tokens).split(',').map(|name| format!("derives {}", name.trim())));
        }
    }
    traits
}

fn is_exhaustive(attributes: &[Attribute]) -> bool {
    !attributes.iter().any(|attribute| attribute.path().is_ident("non_exhaustive"))
}

fn public_fields(fields: &Fields) -> Vec<String> {
    let public = fields.iter().filter(|field| is_public(&field.vis));
    public.map(|syn::Field { ident, ty, .. }| format!("has {}", text(quote!(#ident: #ty)))).collect()
}

/// An item's heading and its parts, if it is public.
fn describe(item: &Item, is_type: &dyn Fn(&str) -> bool) -> Option<(String, Vec<String>)> {
    Some(match item {
        Item::Mod(item) if is_public(&item.vis) && item.ident != "cli" => {
            (format!("mod {}", item.ident), Vec::new())
        }
        Item::Use(item) if is_public(&item.vis) => {
            let tree = text(&item.tree);
            let names = tree.split([',', '{', '}']).filter_map(|name| name.trim().rsplit("::").next());
            ("exports".to_owned(), names.filter(|name| !name.is_empty()).map(str::to_owned).collect())
        }
        Item::Fn(item) if is_public(&item.vis) => (signature(&item.sig), Vec::new()),
        Item::Type(syn::ItemType { vis, ident, generics, ty, .. }) if is_public(vis) => {
            (text(quote!(type #ident #generics = #ty)), Vec::new())
        }
        Item::Const(syn::ItemConst { vis, ident, ty, .. }) if is_public(vis) => {
            (text(quote!(const #ident: #ty)), Vec::new())
        }
        Item::Struct(syn::ItemStruct { vis, ident, generics, attrs, fields, .. }) if is_public(vis) => {
            (text(quote!(struct #ident #generics)), [traits(attrs), public_fields(fields)].concat())
        }
        Item::Enum(syn::ItemEnum { vis, ident, generics, attrs, variants, .. }) if is_public(vis) => {
            let mut cases = Vec::from_iter(
                variants.iter().map(|syn::Variant { ident, fields, .. }| text(quote!(#ident #fields))),
            );
            // One more case would break a `match`, so it must change a line.
            if is_exhaustive(attrs) {
                cases = vec![format!("is just {}", cases.join(", "))];
            }
            (text(quote!(enum #ident #generics)), [traits(attrs), cases].concat())
        }
        Item::Trait(syn::ItemTrait { vis, ident, generics, supertraits, items, .. }) if is_public(vis) => {
            let (mut provided, mut required) = (Vec::new(), Vec::new());
            for item in items {
                match item {
                    TraitItem::Fn(item) if item.default.is_some() => provided.push(signature(&item.sig)),
                    TraitItem::Fn(item) => required.push(signature(&item.sig)),
                    TraitItem::Type(syn::TraitItemType { ident, bounds, .. }) => {
                        required.push(text(quote!(type #ident: #bounds)))
                    }
                    other => panic!("describe {}", text(other)),
                }
            }
            provided.push(format!("requires just {}", required.join("; ")));
            (text(quote!(trait #ident #generics: #supertraits)), provided)
        }
        Item::Impl(syn::ItemImpl { generics, trait_: Some((_, name, _)), self_ty, items, .. }) => {
            let types = items.iter().filter(|item| matches!(item, ImplItem::Type(_))).map(text).collect();
            (
                text(quote!(impl #generics #name for #self_ty)),
                Some(types).filter(|_| is_type(&text(self_ty)) || is_type(&text(name)))?,
            )
        }
        Item::Impl(syn::ItemImpl { generics, self_ty, items, .. }) => {
            let part = |item: &ImplItem| match item {
                ImplItem::Fn(item) if is_public(&item.vis) => Some(signature(&item.sig)),
                ImplItem::Const(syn::ImplItemConst { vis, ident, ty, .. }) if is_public(vis) => {
                    Some(text(quote!(const #ident: #ty)))
                }
                _ => None,
            };
            (
                text(quote!(impl #generics #self_ty)),
                Some(Vec::from_iter(items.iter().filter_map(part))).filter(|parts| !parts.is_empty())?,
            )
        }
        _ => return None,
    })
}

fn public_api(source: &Path) -> BTreeSet<String> {
    let mut items = Vec::new();
    for path in crate::process::files_under(source)
        .iter()
        .filter(|path| path.extension().is_some_and(|end| end == "rs"))
    {
        let module = MODULES
            .iter()
            .find(|(_, places)| places.iter().any(|place| path.starts_with(source.join(place))));
        if let Some((module, _)) = module {
            items.extend(
                syn::parse_file(&fs::read_to_string(path).unwrap())
                    .unwrap()
                    .items
                    .into_iter()
                    .map(|item| (module, item)),
            );
        }
    }
    let names = BTreeSet::from_iter(items.iter().filter_map(|(_, item)| match item {
        Item::Struct(syn::ItemStruct { vis, ident, .. })
        | Item::Enum(syn::ItemEnum { vis, ident, .. })
        | Item::Trait(syn::ItemTrait { vis, ident, .. }) => is_public(vis).then(|| ident.to_string()),
        _ => None,
    }));
    let is_type =
        |text: &str| text.split(|letter: char| !letter.is_alphanumeric()).any(|word| names.contains(word));
    let mut lines = BTreeSet::new();
    for (module, (heading, parts)) in
        items.iter().filter_map(|(module, item)| Some((module, describe(item, &is_type)?)))
    {
        lines.extend(parts.iter().map(|part| format!("{module}: {heading}: {part}")));
        lines.extend(parts.is_empty().then(|| format!("{module}: {heading}")));
    }
    lines
}

#[test]
fn the_public_api_is_as_recorded() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (path, now) = (root.join("tests/public-api.txt"), public_api(&root.join("src")));
    if std::env::var_os("TIDEGATE_RECORD_API").is_some() {
        fs::write(&path, now.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    }
    let recorded = BTreeSet::from_iter(fs::read_to_string(path).unwrap().lines().map(str::to_owned));
    let [gone, new] = [recorded.difference(&now), now.difference(&recorded)].map(Vec::from_iter);
    assert!(gone.is_empty(), "this breaks programs that use {gone:#?}");
    assert!(new.is_empty(), "if it is meant to stay for good, record {new:#?} with TIDEGATE_RECORD_API=1");
}

/// No signature shows these.
const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    const fn is_sent<T: Send>() {}
    is_shared::<(
        tidegate::Engine,
        tidegate::EngineBuilder,
        tidegate::Table,
        tidegate::Rows,
        tidegate::Changes,
        tidegate::Error,
    )>();
    is_shared::<(tidegate::blocking::Engine, tidegate::blocking::Table, tidegate::mask::RowIdMask)>();
    is_sent::<(tidegate::Subscription, tidegate::Query, tidegate::Execute, tidegate::testing::TestJob)>();
};
