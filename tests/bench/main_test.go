// Package bench runs the built binary beside a stock kube-apiserver on etcd, and one on stock kine with PostgreSQL.
// docs/performance.md has the method.
package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/tests/internal/rig"
)

// rounds is odd, so that a median is a value that was measured.
const rounds = 5

func TestMain(m *testing.M) { rig.Main(m) }

// BenchmarkSideBySide has rounds of its own, so it takes -benchtime 1x.
func BenchmarkSideBySide(b *testing.B) {
	var figures report
	for _, part := range []struct {
		name string
		run  func(*testing.B, *report)
	}{{"starts", starts}, {"writes", writes}, {"lists", lists}, {"idle", idle}, {"sleepers", sleepers}} {
		b.Run(part.name, func(b *testing.B) {
			part.run(b, &figures)
			b.ReportMetric(0, "ns/op")
		})
	}
	figures.publish(b)
}

// configMaps speaks protobuf, as the clients of Kubernetes' own controllers do.
func configMaps(cfg *rest.Config) typed.ConfigMapInterface {
	cfg = rest.CopyConfig(cfg)
	cfg.ContentType = runtime.ContentTypeProtobuf
	return kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("default")
}

// create writes an object with 1 KiB of random text.
func create(ctx context.Context, maps typed.ConfigMapInterface, name string) error {
	var text strings.Builder
	for text.Len() < 1<<10 {
		text.WriteString(rand.Text())
	}
	object := &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"text": text.String()[:1<<10]}}
	_, err := maps.Create(ctx, object, metav1.CreateOptions{})
	return err
}

func newName() string { return strings.ToLower(rand.Text()) }

// read is the request whose answer ends a wake or a restart.
func read(ctx context.Context, maps typed.ConfigMapInterface) error {
	_, err := maps.Get(ctx, "first", metav1.GetOptions{})
	return err
}

const saveMemory = "limits: {saveMemory: true}"

// hostMiB returns the anonymous memory of a daemon and its PostgreSQL, whose processes share pages that count once.
func hostMiB(d *rig.Daemon) float64 {
	pids, err := d.Group().Child("postgres").Processes()
	rig.Check(d.T, err)
	sum := rig.AnonymousMiB(d.T, d.Status.PID)
	for _, pid := range pids {
		// One that has ended counts as none.
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
		if _, rest, found := strings.Cut(string(text), "Pss_Anon:"); found {
			kib, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
			rig.Check(d.T, err)
			sum += kib / 1024
		}
	}
	return sum
}
