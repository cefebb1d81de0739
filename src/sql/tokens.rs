//! Respells what sqlparser cannot read. Tokens are changed in their places, blanks too, so that all keep their indexes.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Whitespace};

/// The name of the definition that a pattern's `WITHIN` becomes.
pub(super) const WITHIN: &str = "WITHIN INTERVAL";
/// The function that `MAP[...]` becomes.
pub(super) const MAP_OF: &str = "MAP OF";

/// The table function that is put around a subquery before `MATCH_RECOGNIZE`.
pub(super) const ROWS_OF: &str = "ROWS OF";

const BLANK: Token = Token::Whitespace(Whitespace::Space);

fn quoted(text: &str) -> Token {
    Token::make_word(text, Some('`'))
}

struct Tokens<'a> {
    all: &'a mut [TokenWithSpan],
    /// The indexes of those that were not blank.
    filled: Vec<usize>,
}

impl Tokens<'_> {
    fn get(&self, place: usize) -> &Token {
        self.filled.get(place).map_or(&Token::EOF, |&index| &self.all[index].token)
    }

    fn set(&mut self, place: usize, token: Token) {
        self.all[self.filled[place]].token = token;
    }

    fn is(&self, place: usize, words: &str) -> bool {
        words.split(' ').zip(place..).all(|(word, place)| matches!(self.get(place), Token::Word(found) if found.quote_style.is_none() && found.value == word))
    }

    /// Puts a token in the blank after `place`, if there is one.
    fn add_after(&mut self, place: usize, token: Token) {
        self.all
            .get_mut(self.filled[place] + 1)
            .filter(|next| matches!(next.token, Token::Whitespace(_)))
            .into_iter()
            .for_each(|next| next.token = token.clone());
    }

    /// The place that closes the bracket at `open`, where `depth` tells what each token opens or closes.
    fn close(&self, open: usize, depth: fn(&Token) -> i32) -> Option<usize> {
        let mut level = 0;
        (open..).take_while(|&place| !matches!(self.get(place), Token::EOF | Token::SemiColon)).find(
            |&place| {
                level += depth(self.get(place));
                level <= 0
            },
        )
    }
}

fn brackets(token: &Token) -> i32 {
    i32::from(matches!(token, Token::LParen | Token::LBracket))
        - i32::from(matches!(token, Token::RParen | Token::RBracket))
}

fn angles(token: &Token) -> i32 {
    match token {
        Token::Lt => 1,
        Token::Gt => -1,
        Token::ShiftRight => -2,
        _ => 0,
    }
}

/// Changes folded tokens. Given `text`, which has the text of some of them, a nested type becomes one name, which is that text.
pub(super) fn respell<'t>(
    tokens: &mut [TokenWithSpan],
    text: Option<&dyn Fn(std::ops::Range<usize>) -> &'t str>,
) {
    let filled =
        (0..tokens.len()).filter(|&index| !matches!(tokens[index].token, Token::Whitespace(_))).collect();
    let mut tokens = Tokens { all: tokens, filled };
    for place in 0..tokens.filled.len() {
        let next = tokens.get(place + 1).clone();
        if tokens.is(place, "with local time") {
            tokens.set(place + 1, BLANK);
        } else if tokens.is(place, "skip to")
            && !["first", "last", "next"].iter().any(|word| tokens.is(place + 2, word))
        {
            tokens.add_after(place + 1, Token::make_keyword("LAST"));
        } else if tokens.is(place, "within interval")
            && let Some(define) = (place..place + 10).find(|&place| tokens.is(place, "define"))
        {
            tokens.set(place, Token::make_keyword("DEFINE"));
            tokens.add_after(place, quoted(WITHIN));
            tokens.set(place + 1, Token::make_keyword("AS"));
            tokens.add_after(place + 1, Token::make_keyword("INTERVAL"));
            tokens.set(define, Token::Comma);
        } else if ["both from", "leading from", "trailing from"].iter().any(|words| tokens.is(place, words))
            && place > 1
            && tokens.is(place - 2, "trim")
        {
            tokens.add_after(place, Token::SingleQuotedString(" ".to_owned()));
        } else if (tokens.is(place, "final") || tokens.is(place, "running"))
            && ["first", "last", "count", "sum", "avg", "min", "max"]
                .iter()
                .any(|word| tokens.is(place + 1, word))
            && *tokens.get(place + 2) == Token::LParen
        {
            // With one row for each match, both mean the same.
            tokens.set(place, BLANK);
        } else if (tokens.is(place, "from") || tokens.is(place, "join"))
            && next == Token::LParen
            && let Some(close) = tokens.close(place + 1, brackets)
            && (1..4)
                .take_while(|step| {
                    matches!(tokens.get(close + step), Token::Word(_)) && !tokens.is(close + step, "join")
                })
                .any(|step| tokens.is(close + step, "match_recognize"))
        {
            let before = tokens.filled[place + 1] - 1;
            if before > tokens.filled[place] {
                tokens.all[before].token = quoted(ROWS_OF);
            }
        } else if tokens.is(place, "map")
            && next == Token::LBracket
            && let Some(close) = tokens.close(place + 1, brackets)
        {
            tokens.set(place, quoted(MAP_OF));
            tokens.set(place + 1, Token::LParen);
            tokens.set(close, Token::RParen);
        } else if tokens.is(place, "json_object") && next == Token::LParen {
            pairs_as_arguments(&mut tokens, place + 1);
        } else if let Some(text) = text
            && ["array", "map", "row"].iter().any(|word| tokens.is(place, word))
            && let Some(close) = match next {
                Token::Lt => tokens.close(place + 1, angles),
                // `ROW(a INT)` is a type, and `ROW(a, b)` a value.
                Token::LParen if tokens.is(place, "row") && is_field(&tokens, place + 2) => {
                    tokens.close(place + 1, brackets)
                }
                _ => None,
            }
        {
            tokens.set(place, quoted(text(tokens.filled[place]..tokens.filled[close] + 1)));
            (place + 1..=close).for_each(|inner| tokens.set(inner, BLANK));
        }
    }
}

/// Makes each `[KEY] k VALUE v` or `k : v` within the parenthesis at `open` two arguments. Columns may be called `key` and `value` too.
fn pairs_as_arguments(tokens: &mut Tokens<'_>, open: usize) {
    // Where the current pair's key starts, until it has ended.
    let (mut level, mut key) = (0, Some(open + 1));
    for place in open..tokens.close(open, brackets).unwrap_or(0) {
        level += brackets(tokens.get(place));
        let starts_a_value = matches!(
            tokens.get(place + 1),
            Token::Word(_) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::LParen
        );
        let is_keyword = tokens.is(place, "key") && starts_a_value && !tokens.is(place + 1, "value");
        match (level, tokens.get(place), key) {
            (1, Token::Comma, _) => key = Some(place + 1),
            (1, _, Some(start)) if start == place && is_keyword => tokens.set(place, BLANK),
            (1, token, Some(start))
                if start < place
                    && (*token == Token::Colon
                        || (tokens.is(place, "value") && *tokens.get(place - 1) != Token::Period)) =>
            {
                tokens.set(place, Token::Comma);
                key = None;
            }
            _ => {}
        }
    }
}

/// Whether a name and then a type come at `place`.
fn is_field(tokens: &Tokens<'_>, place: usize) -> bool {
    const TYPES: &str = "array bigint boolean bytes char date decimal double float int integer map row smallint string time timestamp timestamp_ltz tinyint varchar";
    matches!(tokens.get(place), Token::Word(_)) && TYPES.split(' ').any(|word| tokens.is(place + 1, word))
}
