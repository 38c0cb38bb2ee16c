//go:build linux

package gateway

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// BenchmarkListClusters times one account's list of 5 clusters while other accounts' clusters grow from 5 to 995.
// Its baseline is a file from the same gateway, on the same connection.
func BenchmarkListClusters(b *testing.B) {
	w := newWorld(rig.NewHost(b), "")
	objects, err := client.New((&rig.Cluster{Host: w.Host, Kubeconfig: filepath.Join(w.State, "admin.kubeconfig")}).Config(), client.Options{Scheme: api.NewScheme()})
	rig.Check(b, err)
	visitor := w.pds.Client()
	get := func(path, token string) time.Duration {
		request, err := http.NewRequest(http.MethodGet, origin+path, nil)
		rig.Check(b, err)
		request.Header.Set("Authorization", "Bearer "+token)
		began := time.Now()
		response, err := visitor.Do(request)
		rig.Check(b, err)
		defer response.Body.Close()
		if body, err := io.ReadAll(response.Body); err != nil || response.StatusCode != http.StatusOK {
			b.Fatalf("%s answers %s: %s, %v", path, response.Status, body, err)
		}
		return time.Since(began)
	}
	made, medians := 0, map[int]float64{}
	for _, total := range []int{10, 1000} {
		for ; made < total; made++ {
			c := api.NewCluster(fmt.Sprint("c", made), w.alice.DID)
			if made >= 5 {
				c = api.NewCluster(c.Name, fmt.Sprintf("did:web:tenant%d.test", made/5))
			}
			c.Spec.Running, c.Spec.Gateway = new(false), api.GatewayRef{Namespace: api.OperatorNamespace, Name: "gateway"}
			rig.Check(b, objects.Create(b.Context(), c))
			// Waiting now and then keeps each wait within the rig's patience.
			if (made+1)%100 == 0 || made+1 == total {
				awaitText(w.Host, "the cluster is stopped", "cluster", "get", c.Name, "--owner", c.Spec.Account)
			}
		}
		time.Sleep(10 * time.Second) // the last passes end
		token := w.token(w.alice, audience, "listClusters", 5*time.Minute)
		var lists, files []time.Duration
		for range 201 {
			lists, files = append(lists, get("/xrpc/"+nsid("listClusters"), token)), append(files, get("/lexicons/"+nsid("getJob")+".json", ""))
			time.Sleep(100 * time.Millisecond) // an account's rate
		}
		slices.Sort(lists)
		slices.Sort(files)
		medians[total] = lists[100].Seconds() * 1000
		b.ReportMetric(medians[total], fmt.Sprint("median-ms-of-", total))
		b.ReportMetric(lists[198].Seconds()*1000, fmt.Sprint("p99-ms-of-", total))
		b.ReportMetric(files[100].Seconds()*1000, fmt.Sprint("file-ms-of-", total))
	}
	b.ReportMetric(medians[1000]/medians[10], "ratio")
}
