//! `${env:NAME}` in options, and the hiding of passwords wherever options are shown.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::catalog::Options;

const MASK: &str = "******";
/// An option whose name has one of these is a secret as a whole.
const SECRET_WORDS: [&str; 9] = [
    "passw",
    "pwd",
    "secret",
    "jaas",
    "token",
    "credential",
    "key.pem",
    "keystore.key",
    "oauthbearer.config",
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{env:(\w+)\}"));
/// The password of a URL: before its host, or among its parameters.
static IN_URL: LazyLock<[Regex; 2]> =
    LazyLock::new(|| [r"(?s)://(?:\$\{env:\w+\}|[^:/@$])*:(.+)@", r"(?i)passw\w*=([^&]+)"].map(pattern));
/// An option in SQL, also one that lacks a quote or its `=`.
static IN_SQL: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"['"]([\w.-]+)['"]\s*[=:]?\s*(?:'((?:[^']|'')*)|"([^"]*)|([^\s,)']+))"#));

/// The options with their variables' values, and what is wrong if one is not set. That one stays as it is written.
pub(crate) fn expanded(options: &Options) -> (Options, Option<String>) {
    let mut unset = None;
    let mut expand = |name: &str, value: &str| {
        let variable = |found: &Captures<'_>| {
            std::env::var(&found[1]).unwrap_or_else(|_| {
                unset.get_or_insert_with(|| {
                    format!("the option '{name}' needs the environment variable {}; set it", &found[1])
                });
                found[0].to_owned()
            })
        };
        VARIABLE.replace_all(value, variable).into_owned()
    };
    (options.iter().map(|(name, value)| (name.clone(), expand(name, value))).collect(), unset)
}

pub(super) fn has_variable(value: &str) -> bool {
    VARIABLE.is_match(value)
}

/// Where the value of the option `name` holds secrets. The name of a variable is none.
fn secret_parts(name: &str, value: &str) -> Vec<std::ops::Range<usize>> {
    let name = name.to_lowercase();
    let mut parts: Vec<_> = match SECRET_WORDS.iter().any(|word| name.contains(word)) {
        true => std::iter::once(0..value.len()).collect(),
        false => IN_URL
            .iter()
            .flat_map(|part| part.captures_iter(value))
            .filter_map(|found| Some(found.get(1)?.range()))
            .collect(),
    };
    parts.retain(|part| !VARIABLE.replace_all(&value[part.clone()], "").is_empty());
    parts.sort_by_key(|part| part.start);
    parts.dedup_by(|later, part| {
        let overlaps = later.start <= part.end;
        part.end = if overlaps { part.end.max(later.end) } else { part.end };
        overlaps
    });
    parts
}

/// An option's value as it may be shown.
pub(crate) fn shown(name: &str, value: &str) -> String {
    let mut shown = value.to_owned();
    secret_parts(name, value).into_iter().rev().for_each(|part| shown.replace_range(part, MASK));
    shown
}

/// SQL with a `*` for each character of a secret, so that all else keeps its line and column.
pub(crate) fn shown_sql(sql: &str) -> String {
    let (mut secrets, mut from) = (Vec::new(), 0);
    // A value may look like a name, so each search starts within the last match.
    while let Some(found) = IN_SQL.captures_at(sql, from) {
        let (Some(name), Some(value)) = (found.get(1), found.iter().skip(2).flatten().next()) else { break };
        let parts = secret_parts(name.as_str(), value.as_str());
        from = if parts.is_empty() { name.end() + 1 } else { value.end() };
        secrets.extend(parts.into_iter().map(|part| value.start() + part.start..value.start() + part.end));
    }
    let is_secret = |at: usize| secrets.iter().any(|part| part.contains(&at));
    sql.char_indices().map(|(at, char)| if char != '\n' && is_secret(at) { '*' } else { char }).collect()
}

/// A catalog value as it may be shown.
pub(crate) fn shown_json(json: &str) -> String {
    let Ok(mut value) = serde_json::from_str::<serde_json::Value>(json) else { return json.to_owned() };
    let mut has_secret = false;
    for (name, option) in
        value.get_mut("options").and_then(|options| options.as_object_mut()).into_iter().flatten()
    {
        if let serde_json::Value::String(option) = option {
            has_secret |= !secret_parts(name, option).is_empty();
            *option = shown(name, option);
        }
    }
    if has_secret { value.to_string() } else { json.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_and_the_names_of_variables_are_not() {
        for (name, value, expected) in [
            ("password", "p'w", MASK),
            ("password", "${env:PW}", "${env:PW}"),
            ("properties.sasl.jaas.config", "m required password=\"a${env:PW}\";", MASK),
            ("url", "jdbc:postgresql://u:p@ss/x@h:5432/d", "jdbc:postgresql://u:******@h:5432/d"),
            ("url", "jdbc:postgresql://${env:U}:${env:PW}@h/d", "jdbc:postgresql://${env:U}:${env:PW}@h/d"),
            (
                "url",
                "jdbc:postgresql://h:5432/d?Password=x&user=u",
                "jdbc:postgresql://h:5432/d?Password=******&user=u",
            ),
            ("url", "pg://h:5432/d?password=p@ss&user=u", "pg://h:******&user=u"),
            ("key.fields", "id", "id"),
        ] {
            assert_eq!(shown(name, value), expected);
        }
    }

    #[test]
    fn secrets_in_sql_are_hidden_also_where_it_does_not_parse() {
        for (sql, expected) in [
            ("('a' = 'b', 'password' =\n'é''x', 'c' = 'd')", "('a' = 'b', 'password' =\n'****', 'c' = 'd')"),
            ("('a' = 'b' 'password' 'xy')", "('a' = 'b' 'password' '**')"),
            ("('password' = \"xy\")", "('password' = \"**\")"),
            ("('password' = xy, 'url' = 'pg://u:xy@h')", "('password' = **, 'url' = 'pg://u:**@h')"),
            ("('password' = 'xy)", "('password' = '***"),
        ] {
            assert_eq!(shown_sql(sql), expected);
        }
    }
}
