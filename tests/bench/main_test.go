// Package bench runs the built binary beside a stock kube-apiserver on etcd, and one on stock kine with PostgreSQL.
// docs/performance.md has the method.
package bench

import (
	"context"
	"crypto/rand"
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

// setting returns the number in an environment variable, or the usual one.
func setting(b *testing.B, name string, usual int) int {
	text := os.Getenv(name)
	if text == "" {
		return usual
	}
	number, err := strconv.Atoi(text)
	if err != nil || number < 1 {
		b.Fatalf("%s is %q: give a whole number above zero", name, text)
	}
	return number
}

// rounds is best odd, so that as many values lie above the median as below.
func rounds(b *testing.B) int { return setting(b, "ROUNDS", 5) }

func TestMain(m *testing.M) { rig.Main(m) }

// BenchmarkSideBySide has rounds of its own, so it takes -benchtime 1x.
func BenchmarkSideBySide(b *testing.B) {
	var figures report
	for _, part := range []struct {
		name string
		run  func(*testing.B, *report)
	}{{"starts", starts}, {"writes", writes}, {"lists", lists}, {"idle", idle}, {"density", density}} {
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
