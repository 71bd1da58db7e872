//! The users of a fabric.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// The users with whom a fabric is shared, besides this process's own. The default is nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Users(BTreeSet<u32>);

/// A list of users that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ShareError {
    #[error(
        "--share (or ANYVERBS_SHARE) takes user names or ids, separated by commas, and there is no user {0:?}"
    )]
    Unknown(String),
    #[error("--share (or ANYVERBS_SHARE) names too many users; name fewer, or shorten --fabric")]
    TooMany,
    #[error("a fabric that a process hosts cannot be shared with other users")]
    Hosted,
}

impl FromStr for Users {
    type Err = ShareError;

    fn from_str(list: &str) -> Result<Self, ShareError> {
        let id = |user: &str| {
            let id = user.parse().ok().or_else(|| anyverbs_sys::users::by_name(user));
            id.ok_or_else(|| ShareError::Unknown(user.into()))
        };
        list.split_terminator(',').map(id).collect::<Result<_, _>>().map(Self)
    }
}

/// The ids of all its users, this process's included, as [`FromStr`] reads them.
impl fmt::Display for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut all = self.0.clone();
        all.insert(own_user());
        f.write_str(&all.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    }
}

pub(crate) fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

impl Users {
    /// Whether no user has been named.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a process of this user may be at the other end of a connection.
    pub fn admits(&self, user: u32) -> bool {
        user == own_user() || self.0.contains(&user)
    }

    /// Whether each of the users could do anyway all that this process can. Otherwise nothing that comes
    /// through the fabric may name memory for this process to access, or get access to its memory.
    pub fn are_trusted(&self) -> bool {
        self.0.iter().all(|&user| user == own_user() || user == 0)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::FabricName;

    #[test]
    fn names_and_ids_in_any_order_mean_the_same_users() {
        assert_eq!("root,4000".parse::<Users>(), "4000,0,4000".parse());
        assert_eq!("root,,1".parse::<Users>(), Err(ShareError::Unknown(String::new())));
        assert_eq!("no one".parse::<Users>(), Err(ShareError::Unknown("no one".into())));
    }

    #[test]
    fn a_server_admits_the_users_of_its_name_and_none_that_the_fabric_is_called_after() {
        let name: FabricName = format!("4001/{}", anyverbs_sys::random()).parse().unwrap();
        let listener = name.shared_with("4000".parse().unwrap()).unwrap().listen().unwrap();
        let fabric = FabricName::of_listener(listener.as_fd()).unwrap();
        assert!(fabric.to_string().starts_with("4001/"));
        let users = fabric.users();
        assert!(users.admits(4000) && users.admits(own_user()) && !users.admits(4001));
    }

    #[test]
    fn more_users_than_a_socket_name_holds_are_refused() {
        let list: String = (4000..4030).map(|id| format!("{id},")).collect();
        let shared = FabricName::default().shared_with(list.parse().unwrap());
        assert_eq!(shared, Err(ShareError::TooMany));
    }
}
