//go:build linux

package verity

import (
	"bytes"
	"encoding/binary"
	"strings"
	"testing"
)

// The superblock is not covered by the hash, so nothing in it may add a word to the table.
func FuzzSuperblockCannotChangeTheCheck(f *testing.F) {
	good := superblock{Version: 1, DataBlockSize: 4096, HashBlockSize: 4096, DataBlocks: 10, SaltSize: 32}
	copy(good.Signature[:], "verity")
	copy(good.Algorithm[:], "md5 1 ignore_corruption")
	seed, _ := binary.Append(nil, binary.LittleEndian, good)
	if sectors, _, err := table(bytes.NewReader(seed), "a", "b", RootHash{}); err != nil || sectors != 80 {
		f.Fatalf("got %d sectors (%v), want 80", sectors, err)
	}
	f.Add(seed)
	f.Fuzz(func(t *testing.T, header []byte) {
		_, parameters, err := table(bytes.NewReader(header), "a", "b", RootHash{})
		if words := strings.Fields(parameters); err == nil && (len(words) != 10 || words[7] != "sha256" || words[8] != strings.Repeat("0", 64)) {
			t.Errorf("got %q", parameters)
		}
	})
}
