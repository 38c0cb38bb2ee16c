//go:build linux

package previews

import (
	"fmt"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// BenchmarkPreviews has a bare apiserver's start as its baseline.
func BenchmarkPreviews(b *testing.B) {
	w, times := newWorld(b), map[string][]float64{}
	timed := func(name, script string) {
		times[name] = append(times[name], rig.Seconds(func() {
			if got := w.shell(w.Host, script); got.Code != 0 {
				b.Fatal(got.Stderr)
			}
		}))
	}
	timed("install", `berth cluster create base --local-nodes 1 --sleep-workloads && berth cluster load-image base main.tar && berth cluster kubeconfig base --merge
		berth cluster start base --wait && helm install shop ./chart --wait=legacy && berth cluster stop base --wait`)
	for round := 1; b.Loop(); round++ {
		name := fmt.Sprint("pr-", round)
		bare := rig.NewStock(b).OnEtcd()
		times["bare"] = append(times["bare"], bare.StartAPIServer())
		bare.Stop()
		timed("pod", `berth cluster create one --local-nodes 1 && berth cluster load-image one main.tar && berth cluster kubeconfig one --merge
			until kubectl run app --image shop:main -- serve; do sleep 0.1; done; kubectl wait --for=condition=Ready pod/app --timeout 2m`)
		w.Berth("cluster", "delete", "one", "--wait")
		timed("clone", "berth cluster create "+name+" --from base")
		timed("then-page", "until curl --fail "+urlOf(round)+"; do sleep 0.1; done")
		w.Berth("cluster", "sleep", name)
		timed("wake", "curl --fail "+urlOf(round))
		w.Berth("cluster", "delete", name, "--yes", "--wait")
	}
	for name, seconds := range times {
		b.ReportMetric(rig.Median(seconds), "s-"+name)
		b.ReportMetric(rig.Median(seconds)/rig.Median(times["bare"]), name+"/bare")
	}
}
