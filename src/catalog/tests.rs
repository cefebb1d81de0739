use std::collections::BTreeMap;

use proptest::prelude::*;
use tempfile::TempDir;
use tidegate_actors::state::Store;

use super::keys::{Key, TableInfoKey};
use super::*;
use crate::seeded;

fn on_rocksdb() -> (Catalog, TempDir) {
    let folder = TempDir::new().unwrap();
    let store = Arc::new(Store::open(folder.path(), 8 << 20, false).unwrap());
    (Catalog::open(Arc::new(RocksDbKeyValue::new(store))).unwrap(), folder)
}

#[cfg(feature = "cluster")]
#[path = "../../tests/all/daemon.rs"]
#[expect(dead_code)]
mod daemon;

#[cfg(feature = "cluster")]
fn on_etcd(cluster: &str) -> Catalog {
    static ETCD: std::sync::LazyLock<daemon::Etcd> = std::sync::LazyLock::new(daemon::Etcd::start);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let etcd = EtcdKeyValue::connect(client, vec![ETCD.url.parse().unwrap()], cluster).unwrap();
    Catalog::open(Arc::new(etcd)).unwrap()
}

/// Runs `check` on an empty catalog of each kind.
fn on_each_backend(check: impl Fn(&Catalog)) {
    check(&on_rocksdb().0);
    #[cfg(feature = "cluster")]
    {
        let cluster = fastrand::u64(..).to_string();
        let (catalog, other) = (on_etcd(&cluster), on_etcd(&cluster));
        check(&catalog);
        other.refresh().unwrap();
        assert_eq!(other.kv.list("").unwrap(), catalog.kv.list("").unwrap(), "another node sees otherwise");
    }
}

#[cfg(feature = "cluster")]
#[test]
fn nodes_that_race_lose_no_change_and_share_no_id() {
    let create = |node: u32| {
        let catalog = on_etcd("race");
        for number in 0..10 {
            let created = table(catalog.next_id().unwrap(), &format!("t{node}-{number}"));
            catalog.change(|transaction| catalog.tables.create(transaction, &created, None)).unwrap();
        }
        let shared = table(catalog.next_id().unwrap(), "shared");
        catalog.change(|transaction| catalog.tables.create(transaction, &shared, None)).is_ok()
    };
    let winners = std::thread::scope(|scope| {
        let nodes = [1, 2, 3].map(|node| scope.spawn(move || create(node)));
        nodes.map(|node| u8::from(node.join().unwrap()))
    });
    assert_eq!(winners.iter().sum::<u8>(), 1);
    assert_eq!(keys(&on_etcd("race"), "__table_info/").len(), 31);
    // Its name starts with the other's.
    assert_eq!(keys(&on_etcd("rac"), "__table_info/").len(), 0);
}

#[test]
fn a_change_of_thousands_of_keys_is_one_transaction() {
    on_each_backend(|catalog| {
        catalog
            .change(|transaction| catalog.flows.create(transaction, &flow(9, &[1; 256], &[4, 5, 6])))
            .unwrap();
        assert_eq!(keys(catalog, "__flow/").len(), 2 + 256 * (2 + 3));
    });
}

fn name(table: &str) -> TableName {
    TableName { catalog: DEFAULT_CATALOG.into(), schema: DEFAULT_SCHEMA.into(), table: table.into() }
}

fn table(id: u32, table: &str) -> TableInfo {
    let columns = vec![Column::new("v", SqlType::Decimal(8, 2))];
    TableInfo {
        keeping: None,
        id,
        version: 0,
        name: name(table),
        spelling: table.into(),
        kind: TableKind::Connector,
        columns,
        primary_key: vec![],
        partitioned_by: vec![],
        watermark: None,
        options: Options::new(),
    }
}

fn flow(id: u32, partitions: &[u32], sources: &[u32]) -> FlowInfo {
    let (catalog, name) = (DEFAULT_CATALOG.to_owned(), format!("f{id}"));
    FlowInfo {
        is_stale: false,
        last_state: 2,
        id,
        version: 0,
        catalog,
        name,
        sources: sources.into(),
        sink: 1,
        inserts: vec![],
        options: Options::new(),
        partitions: partitions.into(),
        state: vec![],
        token: String::new(),
    }
}

fn keys(catalog: &Catalog, prefix: &str) -> Vec<String> {
    catalog.kv.list(prefix).unwrap().into_iter().map(|(key, _)| key).collect()
}

#[test]
fn a_key_has_one_spelling() {
    assert_eq!(TableInfoKey::decode("__table_info/4294967295").unwrap().table_id, u32::MAX);
    for key in ["4294967296", "007", "1/2", "+1", "", "1/"] {
        let error = TableInfoKey::decode(&format!("__table_info/{key}")).unwrap_err();
        assert!(error.to_string().contains("is not a key of `__table_info`"), "{error}");
    }
    assert_eq!(name("a/b%2F").encode(), "__table_name/tidegate/public/a%2Fb%252F");
    assert!(TableName::decode("__table_name/tidegate/public/a%b").is_err());
}

#[test]
fn a_flow_has_its_documented_keys_and_none_once_dropped() {
    on_each_backend(|catalog| {
        let created = flow(9, &[0, 1, 1], &[4, 5]);
        catalog.change(|transaction| catalog.flows.create(transaction, &created)).unwrap();
        let keys_now = keys(catalog, "__flow/");
        assert_eq!(keys_now.len(), 2 + 3 * (2 + 2));
        for key in ["info/9", "name/tidegate/f9", "route/9/2", "flownode/1/9/2", "source_table/5/1/9/2"] {
            assert!(keys_now.contains(&format!("__flow/{key}")), "{key}");
        }
        assert_eq!(catalog.flows.reading(5).unwrap(), std::slice::from_ref(&created));

        catalog
            .change(|transaction| catalog.flows.update(transaction, &created, flow(9, &[0], &[4])))
            .unwrap();
        assert_eq!(keys(catalog, "__flow/").len(), 2 + (2 + 1));
        catalog.change(|transaction| catalog.flows.drop(transaction, 9)).unwrap();
        assert_eq!(keys(catalog, "__flow/"), [""; 0]);
    });
}

#[test]
fn a_node_lists_only_its_own_flows_in_numeric_order() {
    on_each_backend(|catalog| {
        for flow in [flow(10, &[1], &[]), flow(9, &[1, 1], &[]), flow(2, &[11], &[])] {
            catalog.change(|transaction| catalog.flows.create(transaction, &flow)).unwrap();
        }
        assert_eq!(catalog.flows.on_node(1).unwrap().iter().map(|flow| flow.id).collect::<Vec<_>>(), [9, 10]);
    });
}

#[test]
fn an_identical_create_succeeds_again_and_another_finds_the_name_taken() {
    on_each_backend(|catalog| {
        let create =
            |id| catalog.change(|transaction| catalog.tables.create(transaction, &table(id, "t"), None));
        create(1).unwrap();
        create(1).unwrap();
        assert!(create(2).unwrap_err().to_string().contains("the name is taken"));
        assert_eq!(keys(catalog, "__dn_table/"), ["__dn_table/0/1"]);
    });
}

#[test]
fn of_two_updates_from_one_version_exactly_one_wins() {
    on_each_backend(|catalog| {
        let current = table(1, "t");
        catalog.change(|transaction| catalog.tables.create(transaction, &current, None)).unwrap();
        let staged = ["a", "b"].map(|new_name| {
            let mut transaction = Transaction::default();
            catalog.tables.update(&mut transaction, &current, table(1, new_name)).unwrap();
            transaction
        });
        assert_eq!(staged.map(|transaction| catalog.kv.transact(&transaction).unwrap()), [true, false]);
        let rename = |new_name| {
            catalog.change(|transaction| catalog.tables.update(transaction, &current, table(1, new_name)))
        };
        rename("a").unwrap();
        assert!(rename("b").unwrap_err().to_string().contains("changed meanwhile"));
    });
}

fn overwrite(catalog: &Catalog, key: &str, edit: impl Fn(String) -> String) {
    let stored = String::from_utf8(catalog.kv.get(key).unwrap().unwrap()).unwrap();
    let changes = [(key.to_owned(), Some(edit(stored).into_bytes()))].into();
    assert!(catalog.kv.transact(&Transaction { changes, ..Default::default() }).unwrap());
}

#[test]
fn an_update_compares_the_stored_bytes_and_a_newer_format_is_refused() {
    on_each_backend(|catalog| {
        catalog.change(|transaction| catalog.tables.create(transaction, &table(1, "t"), None)).unwrap();
        overwrite(catalog, "__table_info/1", |stored| stored.replace(',', " , "));
        catalog
            .change(|transaction| catalog.tables.update(transaction, &table(1, "t"), table(1, "u")))
            .unwrap();
        overwrite(catalog, "__table_info/1", |stored| stored.replace("\"format\":1", "\"format\":2"));
        assert!(catalog.tables.get(1).unwrap_err().to_string().contains("has format 2"));
    });
}

proptest! {
    #![proptest_config(seeded(32))]

    /// A step creates, renames or drops.
    #[test]
    fn tables_behave_like_a_map_from_names_to_fresh_ids(steps in prop::collection::vec((0..3u8, "[a/%]{1,2}", "[a/%]{1,2}"), 0..40)) {
        on_each_backend(|catalog| {
            let (mut model, mut last_id) = (BTreeMap::new(), 0);
            for (action, first, second) in steps.clone() {
                match (action, catalog.tables.find(&name(&first)).unwrap()) {
                    (0, _) | (_, None) => {
                        let id = catalog.next_id().unwrap();
                        assert!(id > std::mem::replace(&mut last_id, id));
                        let created = catalog.change(|transaction| catalog.tables.create(transaction, &table(id, &first), None));
                        assert_eq!(created.is_ok(), *model.entry(first).or_insert(id) == id);
                    }
                    (1, Some(found)) => {
                        let renamed = catalog.change(|transaction| catalog.tables.update(transaction, &found, table(0, &second)));
                        assert_eq!(renamed.is_ok(), first == second || !model.contains_key(&second));
                        if renamed.is_ok() {
                            model.remove(&first);
                            model.insert(second, found.id);
                        }
                    }
                    (_, Some(found)) => {
                        catalog.change(|transaction| catalog.tables.drop(transaction, found.id)).unwrap();
                        model.remove(&first);
                    }
                }
                let listed = catalog.tables.list(DEFAULT_CATALOG, DEFAULT_SCHEMA).unwrap();
                assert!(listed.into_iter().map(|table| (table.name.table, table.id)).eq(model.clone()));
                assert_eq!(catalog.tables.on_node(LOCAL_NODE).unwrap().len(), model.len());
            }
        });
    }
}
