# Copies the release's rules from an earlier host path, if they are newer than the node's own rules.
# The script runs as the node's user, and ignores any file that another user could have planted.
#
# Arguments: PREVIOUS_VOLUME RELEASE_FOLDER PRESENT_FILE ADMIN_FOLDER
set -eu
path=$1

# Appends $1 to $path. Exits unless that path exists, belongs to user $2, and is not a symlink.
descend() {
  path=$path/$1
  [ -e "$path" ] || exit 0
  if [ -L "$path" ] || [ "$(stat -c %u "$path")" != "$2" ]; then
    echo "ignoring the rules under $path, which another user may have put there" >&2
    exit 0
  fi
}

for level in $(echo "$2/rules" | tr / ' '); do
  descend "$level" 0
done
descend private "$(id -u)"
descend rules.v1 "$(id -u)"
if [ ! -e "$3" ] || [ "$path" -nt "$3" ]; then
  umask 077
  mkdir -p "$4"
  cp "$path" "$4/rules.v1"  # The node merges this copy into its own.
  echo "carrying over the rules in $path"
fi
