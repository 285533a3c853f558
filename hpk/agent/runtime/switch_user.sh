#!/bin/sh
# hpk puts this in the place of gosu, su-exec and setpriv. Only one user is mapped, so it cannot change to another:
# it enters a user namespace in which that same user has the wanted uid and gid.

fail() { echo "${0##*/}: $*" >&2; exit 1; }

# Sets id, primary and home from the entry of a table that has a name or a number.
look_up() {
    id= primary=0 home=/
    [ ! -r "/etc/$1" ] || while IFS=: read -r name _ number group _ folder _ || [ -n "$name" ]; do
        if [ "$name" = "$2" ] || [ "$number" = "$2" ]; then id=$number primary=$group home=$folder; return; fi
    done <"/etc/$1"
    case $2 in '' | *[!0-9]*) fail "no entry for '$2' in /etc/$1" ;; esac
    id=$2
}

# Prints the uid, the gid, how many arguments come before the command, and the home folder if it is to be set.
# A subshell calls it, since its variables may be the container's too.
read_arguments() {
    read -r old_uid _ </proc/self/uid_map; read -r old_gid _ </proc/self/gid_map
    user= wanted= count=$#
    if [ "${0##*/}" = setpriv ]; then
        while case ${1-} in -?*) ;; *) false ;; esac; do
            case $1 in
            --) shift; break ;;
            --reuid=* | --euid=*) user=${1#*=} ;;
            --regid=* | --egid=*) wanted=${1#*=} ;;
            --reuid | --euid) user=$2; shift ;;
            --regid | --egid) wanted=$2; shift ;;
            --ruid | --rgid | --groups | --*-caps | --bounding-set | --securebits | --pdeathsig) shift ;;
            esac
            shift
        done
        [ -n "$user" ] || return 0
        look_up passwd "$user"; uid=$id gid=$old_gid new_home=
    else
        [ $# -ge 2 ] || return 0
        case $1 in -*) return 0 ;; *:*) user=${1%%:*} wanted=${1#*:} ;; *) user=$1 ;; esac
        shift
        look_up passwd "${user:-$old_uid}"; uid=$id gid=$primary new_home=$home
    fi
    [ -z "$wanted" ] || { look_up group "$wanted"; gid=$id; }
    echo "$uid $old_uid $gid $old_gid $((count - $#)) $new_home"
}

hpk_found=$(read_arguments "$@") || exit
[ -n "$hpk_found" ] || exec "$0.hpk-original" "$@"
read -r hpk_uid hpk_old_uid hpk_gid hpk_old_gid hpk_skip hpk_home <<END
$hpk_found
END
shift "$hpk_skip"
[ -z "$hpk_home" ] || export HOME="$hpk_home"

# The maps are written from outside, since an older unshare can map only root. They are refused until it has run.
(
    until echo "$hpk_gid $hpk_old_gid 1" >/proc/$$/gid_map; do
        [ $((hpk_tries += 1)) -lt 200000 ] && [ -e /proc/$$ ] || exit
    done
    echo "$hpk_uid $hpk_old_uid 1" >/proc/$$/uid_map
) 2>/dev/null &
exec /dev/.hpk/loader --library-path /dev/.hpk /dev/.hpk/unshare --user /bin/sh -c '
    while [ -e "/proc/$1" ]; do (:); done
    (read -r _ </proc/self/uid_map) || { echo "$0: cannot change user" >&2; exit 1; }
    shift; exec "$@"' "${0##*/}" $! "$@"
