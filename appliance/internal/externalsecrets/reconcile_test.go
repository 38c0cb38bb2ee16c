package externalsecrets

import (
	"context"
	"errors"
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/fake"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
)

// fakeVault has the same values under every key.
type fakeVault struct {
	recipe.Vault
	data map[string]any
	err  error
}

func (v fakeVault) Read(context.Context, string, int) (data, metadata map[string]any, err error) {
	return v.data, nil, v.err
}

// Each row befalls an ExternalSecret whose Secret has the password "old".
func TestReconcile(t *testing.T) {
	password := func(text string) fakeVault { return fakeVault{data: map[string]any{"password": text}} }
	for name, row := range map[string]struct {
		deletionPolicy   string
		vault            fakeVault
		written, surplus bool
		reason, want     string
	}{
		"nothing is due":         {deletionPolicy: "Retain", vault: password("new"), reason: reasonSynced, want: "old"},
		"its key is written":     {deletionPolicy: "Retain", vault: password("new"), written: true, reason: reasonSynced, want: "new"},
		"the vault fails":        {deletionPolicy: "Delete", vault: fakeVault{err: errors.New("sealed")}, written: true, reason: reasonFailed, want: "old"},
		"its key is gone":        {deletionPolicy: "Retain", written: true, reason: reasonFailed, want: "old"},
		"and the Secret follows": {deletionPolicy: "Delete", written: true, reason: reasonDeleted},
		"it is past the limit":   {deletionPolicy: "Retain", vault: password("new"), written: true, surplus: true, reason: reasonUnsupported, want: "old"},
	} {
		object := new(unstructured.Unstructured)
		if err := yaml.Unmarshal(fmt.Appendf(nil, `{apiVersion: external-secrets.io/v1, kind: ExternalSecret, metadata: {namespace: default, name: db, uid: db},
  spec: {secretStoreRef: {kind: %s, name: %s}, target: {deletionPolicy: %s}, dataFrom: [{extract: {key: db}}]}}`, recipe.StoreKind, recipe.StoreName, row.deletionPolicy), object); err != nil {
			t.Fatal(err)
		}
		tenant, e := fake.NewClientset(), &entry{header: named("db", "1", 0)}
		c := &Controller{options: Options{Client: tenant}, objects: dynamicfake.NewSimpleDynamicClient(runtime.NewScheme(), object), vault: password("old")}
		c.reconcile(t.Context(), e)
		c.vault, e.written, e.surplus = row.vault, row.written, row.surplus
		result := c.reconcile(t.Context(), e)

		object, err := c.objects.Resource(resource("externalsecrets")).Namespace("default").Get(t.Context(), "db", metav1.GetOptions{})
		if err != nil {
			t.Fatal(err)
		}
		var got string
		if secret, err := tenant.CoreV1().Secrets("default").Get(t.Context(), "db", metav1.GetOptions{}); err == nil {
			got = string(secret.Data["password"])
		}
		if ready := statusOf(object).Conditions[0]; ready.Reason != row.reason || got != row.want || result.failed != (row.reason == reasonFailed) {
			t.Errorf("if %s, the password is %q, the condition %+v and the result %+v", name, got, ready, result)
		}
	}
}
