# Makes the node's user the owner of a release's folders on a host, and restricts their modes.
# The script runs as root, with only the CHOWN capability.
#
# Arguments: USER GROUP RELEASE_FOLDER, then VOLUME NAME MODE for each folder.
set -eu
user=$1 group=$2 release=$3
shift 3

refuse() {
  echo "cannot use $1 in the host path: $2" >&2
  exit 1
}

# Creates the folder $1, or checks that it belongs to root or to user $2. Other users cannot replace
# entries of its parent, so nobody can swap the folder after this check.
check() {
  [ -e "$1" ] || [ -L "$1" ] || mkdir -m 700 "$1"
  [ -d "$1" ] && [ ! -L "$1" ] || refuse "$1" "it is not a folder. Delete it"
  owner=$(stat -c %u "$1")
  [ "$owner" = 0 ] || [ "$owner" = "$2" ] || refuse "$1" "it belongs to user $owner. Delete it"
}

while [ $# -gt 0 ]; do
  cd "$1"
  [ -k . ] || [ -z "$(find . -maxdepth 0 -perm -o+w)" ] ||
    refuse "any folder" "any user can replace the host path's contents. Give the host path mode 755"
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
