# Gives a release's folders on a host to the node's user, and closes them to everyone else.
# It runs as root with no capability but CHOWN.
#
# Arguments: USER GROUP RELEASE_FOLDER, then VOLUME NAME MODE for each folder.
set -eu
user=$1 group=$2 release=$3
shift 3

refuse() {
  echo "cannot use $1 in the host path: $2" >&2
  exit 1
}

# Makes the folder $1, or checks that it is root's or the user $2's. Its parent is closed, so
# nobody can swap it after this check.
check() {
  [ -e "$1" ] || [ -L "$1" ] || mkdir -m 700 "$1"
  [ -d "$1" ] && [ ! -L "$1" ] || refuse "$1" "it is not a folder. Delete it"
  owner=$(stat -c %u "$1")
  [ "$owner" = 0 ] || [ "$owner" = "$2" ] || refuse "$1" "it belongs to user $owner. Delete it"
}

while [ $# -gt 0 ]; do
  cd "$1"
  [ -k . ] || [ -z "$(find . -maxdepth 0 -perm -o+w)" ] ||
    refuse "any folder" "every user can replace what is in it. Give it mode 755"
  for level in $(echo "$release" | tr / ' '); do
    check "$level" 0
    chmod 755 "$level"
    cd "$level"
  done
  check "$2" "$user"
  chown 0 "$2"  # Only the owner may change the mode.
  chmod "$3" "$2"
  chown "$user:$group" "$2"
  shift 3
done
