//go:build linux

package devices

import (
	"slices"
	"testing"
	"testing/fstest"
)

const (
	deps = `kernel/drivers/net/r8169.ko: kernel/drivers/net/libphy.ko
kernel/drivers/net/realtek.ko: kernel/drivers/net/libphy.ko
kernel/drivers/net/libphy.ko:
kernel/fs/ext4.ko:
kernel/arch/crc32c-intel.ko:
`
	aliases = `# Aliases extracted from modules themselves.
alias pci:v000010ECd00008168sv*sd*bc*sc*i* r8169
alias dmi:*:svnAcme:* realtek
alias usb:v0BDAp8153d0[0-2]* realtek
alias crypto-crc32c crc32c_intel
`
	softdeps = "softdep r8169 pre: realtek post: ext4\nsoftdep ext4 pre: crypto-crc32c\n"
)

func parse(t *testing.T, deps, aliases, softdeps string) *index {
	x, err := readIndex(fstest.MapFS{
		"modules.dep": {Data: []byte(deps)}, "modules.alias": {Data: []byte(aliases)}, "modules.softdep": {Data: []byte(softdeps)},
	})
	if err != nil {
		t.Fatal(err)
	}
	return x
}

func TestModaliasGivesModulesInOrder(t *testing.T) {
	x := parse(t, deps, aliases, softdeps)
	for modalias, want := range map[string][]string{
		"pci:v000010ECd00008168sv00001043sd00008677bc02sc00i00": {"libphy", "realtek", "r8169"},
		"pci:v000010ECd00008169sv00001043sd00008677bc02sc00i00": nil,
		"dmi:bd01/02/2024:svnAcme:pnN/A:":                       {"libphy", "realtek"},
		"usb:v0BDAp8153d0100":                                   {"libphy", "realtek"},
		"usb:v0BDAp8153d0300":                                   nil,
		"ext4":                                                  {"crc32c_intel", "ext4"},
	} {
		var got []string
		for _, module := range x.resolve(modalias) {
			got = append(got, x.plan(module)...)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", modalias, got, want)
		}
	}
}

func FuzzPlanEndsWithItsModule(f *testing.F) {
	f.Add(deps, aliases, softdeps, "r8169")
	f.Add("a.ko: b.ko\nb.ko: a.ko", "alias [ a", "softdep", "a")
	f.Fuzz(func(t *testing.T, deps, aliases, softdeps, module string) {
		plan := parse(t, deps, aliases, softdeps).plan(module)
		if slices.Index(plan, module) != len(plan)-1 {
			t.Errorf("the plan for %q is %q", module, plan)
		}
	})
}
