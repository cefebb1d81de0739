//! The memory that a container allows this process, from Linux's control groups.

use std::fs;
use std::path::Path;

/// The process may take a quarter more than its budget, and this much besides.
const OVERHEAD_BYTES: usize = 128 << 20;

/// The least limit of the process's group and of those above it, in either version of control groups. `root` stands for `/`.
fn limit_bytes(root: &Path) -> Option<usize> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read =
            |group| fs::read_to_string(root.join(mount).join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit_of).min()
}

/// The largest budget that keeps the process within its limit, if it has one.
pub(super) fn most_memory_bytes() -> Option<usize> {
    limit_bytes(Path::new("/")).map(|limit| limit.saturating_sub(OVERHEAD_BYTES) / 5 * 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), *text));
        for (name, text) in files.chain([("proc/self/cgroup".to_owned(), groups)]) {
            fs::create_dir_all(root.path().join(&name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        limit_bytes(root.path())
    }

    #[test]
    fn the_limit_is_the_least_of_the_groups_that_hold_the_process() {
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
        assert_eq!(limit("0::/\n", &[("memory.max", "512\n")]), Some(512));
        let nested = [("a/memory.max", "300\n"), ("a/b:c/memory.max", "400\n"), ("other/memory.max", "1\n")];
        assert_eq!(limit("0::/a/b:c\n", &nested), Some(300));
        // Docker mounts the container's own group at the top, and names it by its path on the host.
        assert_eq!(
            limit("5:cpu:/docker/x\n4:memory:/docker/x\n", &[("memory/memory.limit_in_bytes", "700\n")]),
            Some(700)
        );
    }
}
