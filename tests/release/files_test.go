//go:build vm

package release

import (
	"debug/elf"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestEveryFileHasItsChecksum(t *testing.T) {
	checked := shell(rig.NewHost(t), `cd "$1" && sha256sum --check --strict SHA256SUMS`, filepath.Dir(released(t, "SHA256SUMS")[0]))
	if got, want := strings.Count(checked, ": OK"), len(released(t, "*"))-1; got != want {
		t.Errorf("%d of %d files are checked:\n%s", got, want, checked)
	}
}

func TestBinariesAreStatic(t *testing.T) {
	for _, path := range released(t, "berth-linux-*") {
		arch, dir := strings.TrimPrefix(filepath.Base(path), "berth-linux-"), t.TempDir()
		shell(rig.NewHost(t), `cd "$1"; tar --extract --strip-components 1 --file "$2"; sha256sum --check SHA256SUMS`, dir, released(t, "kubernetes-linux-"+arch+".tar.gz")[0])
		for _, path := range []string{path, filepath.Join(dir, "kubelet")} {
			binary, err := elf.Open(path)
			rig.Check(t, err)
			want := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[arch]
			if binary.Machine != want || slices.ContainsFunc(binary.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP }) {
				t.Errorf("%s is for %v, or needs a loader", path, binary.Machine)
			}
			binary.Close()
		}
	}
}

func TestImageAndUpdate(t *testing.T) {
	image, err := filepath.Abs("../../out/berth.raw")
	rig.Check(t, err)
	rig.Contains(t, shell(rig.NewHost(t), `zstdcat "$1" | cmp - "$2"
		tar --extract --file "$3" berth-update.json berth-update.json.sig
		echo "release $(cat "$3.pub")" >signers
		ssh-keygen -Y verify -f signers -I release -n berth-update -s berth-update.json.sig <berth-update.json`,
		released(t, "berth.raw.zst")[0], image, released(t, "berth.update")[0]), "Good")
}

func TestSBOMCoversEachPart(t *testing.T) {
	text, err := os.ReadFile(released(t, "berth.spdx.json")[0])
	rig.Check(t, err)
	rig.Contains(t, string(text), "SPDX-2", "pkg:golang/github.com/k3s-io/kine@", "pkg:golang/k8s.io/kubernetes", "pkg:deb/debian/postgresql-17@",
		"pkg:deb/debian/cloud-init@", "pkg:golang/github.com/containernetworking/plugins@", "pkg:cargo/dumbpipe@")
}
