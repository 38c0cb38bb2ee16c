//go:build linux

package restore

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
)

func TestCommitted(t *testing.T) {
	p := &plan{Restore: records.Restore{Instance: "new", Replaces: "old", Appliance: "here", Name: "web", Version: "1.33.4"}, wanted: api.NewCluster("web", "")}
	p.wanted.Spec.Vault = true
	for want, edit := range map[string]func(*api.Cluster){
		"<nil>":            func(*api.Cluster) {},
		"is being deleted": func(c *api.Cluster) { c.DeletionTimestamp = new(metav1.Now()) },
		"by someone else":  func(c *api.Cluster) { c.Status.Instance = "another" },
		"someone else":     func(c *api.Cluster) { c.Annotations = map[string]string{api.RestoredAnnotation: "another"} },
		"restore it there": func(c *api.Cluster) { c.Status.Appliance = "there" },
	} {
		current := api.NewCluster("web", "")
		current.Spec.Version, current.Spec.Gateway.Name = "1.34.3", "gateway"
		current.Status = api.ClusterStatus{Instance: "old", Appliance: "here"}
		edit(current)
		next, err := p.committed(current)
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
		if err == nil && (!next.Spec.Vault || next.Spec.Version != "1.33.4" || next.Spec.Gateway.Name != "gateway" || next.Annotations[api.RestoredAnnotation] != "new") {
			t.Errorf("the committed object is %+v", next)
		}
	}
}

func TestOnlyAClusterWithTheBackupsKeysIsReplaced(t *testing.T) {
	keys := func(id string) *kube.Identity {
		bundle, errMint := kube.MintIdentity(id)
		identity, err := kube.ParseIdentity(bundle, id)
		if err := errors.Join(errMint, err); err != nil {
			t.Fatal(err)
		}
		return identity
	}
	p := &plan{manifest: &backup.Manifest{Instance: "first"}, identity: keys("first")}
	for name, row := range map[string]struct {
		status api.ClusterStatus
		keys   *kube.Identity
		may    bool
	}{
		"it took the backup":   {api.ClusterStatus{Instance: "first"}, nil, true},
		"it was restored":      {api.ClusterStatus{Instance: "second", FirstInstance: "first"}, nil, true},
		"a copy":               {api.ClusterStatus{Instance: "copy"}, p.identity, true},
		"another":              {api.ClusterStatus{Instance: "other"}, keys("other"), false},
		"another without keys": {api.ClusterStatus{Instance: "other"}, nil, false},
		"a new one":            {api.ClusterStatus{}, nil, false},
	} {
		if err := p.checkReplacement(&api.Cluster{Status: row.status}, row.keys); (err == nil) != row.may {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
