//go:build vm

package boot_test

import (
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/berth/berth/tests/internal/rig"
)

// BenchmarkBoot sets a first boot, and the one after it, against the same kernel reaching an empty init on the same
// emulated machine. All times are the guest's own, from the kernel's start.
func BenchmarkBoot(b *testing.B) {
	m := newMachine(b, 9)
	m.serveDHCP(b)
	m.cidata(b, "seed", m.userData(b, "bench", "ntp: {enabled: false}\nberth:\n  clusters: [{name: demo}]\n"+slowStart))
	hardware := m.drive("disk", "virtio-blk-pci") + " " + m.drive("seed", "virtio-blk-pci")
	kernels, _ := filepath.Glob("../../.tools/image/picked/root/usr/lib/modules/*/vmlinuz")
	if len(kernels) != 1 {
		b.Fatal("the image's kernel is missing: run `make image`")
	}
	run("", "go", "build", "-o", m.path("init"), "./testdata/emptyinit").must(b)
	run("", "sh", "-c", `cd "$0" && echo init | cpio --quiet --create --format=newc >initrd`, m.dir).must(b)

	sums := map[string]time.Duration{}
	add := func(name, text, event string) {
		matches := regexp.MustCompile(event+`.* uptime=(\S+)`).FindAllStringSubmatch(text, -1)
		if matches == nil {
			b.Fatalf("%q is missing from:\n%s", event, text)
		}
		took, err := time.ParseDuration(matches[len(matches)-1][1])
		rig.Check(b, err)
		sums[name] += took
	}
	for b.Loop() {
		m.flash(b, "disk")
		m.powerOn(b, hardware, "-kernel", kernels[0], "-initrd", m.path("initrd"), "-append 'console=tty0 console=ttyS0,115200 quiet'")
		add("empty", m.expect(b, "(empty init .*)"), "empty init")
		m.cutPower()
		for _, boot := range []string{"first", "later"} {
			m.powerOn(b, hardware)
			m.expect(b, "Cluster +demo +Ready")
			m.awaitSSH(b)
			log := m.bundle(b)["logs/init.log"]
			add(boot+"-ssh", log, "SSH is up")
			add(boot+"-ready", log, "phase=Ready")
			m.ssh("system poweroff").must(b)
			m.awaitOff(b)
		}
		m.forgetHostKey(b)
	}
	b.ReportMetric(0, "ns/op")
	for name, sum := range sums {
		b.ReportMetric(sum.Seconds()/float64(b.N), name+"-s")
		if name != "empty" {
			b.ReportMetric(float64(sum)/float64(sums["empty"]), name+"/empty")
		}
	}
}
