package externalsecrets

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
	"github.com/berth/berth/internal/retry"
)

const (
	// maxServed is how many of a cluster's ExternalSecrets are served. As many more are told why they are not.
	maxServed = 500
	// cacheLag is how long a write of the controller's own may take to show in the cache.
	cacheLag = 2 * time.Second
	maxRetry = 5 * time.Minute
)

// A header is what is kept of an ExternalSecret or a Secret.
type header struct {
	key     types.NamespacedName
	uid     types.UID
	created int64
	version string
}

func headerOf(object metav1.Object, version string) header {
	return header{types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}, object.GetUID(), object.GetCreationTimestamp().Unix(), version}
}

// editVersion changes with the spec, the labels and the annotations, and not with the status.
func editVersion(object metav1.Object) string {
	return fmt.Sprint(object.GetGeneration(), "-", digest([]any{object.GetLabels(), object.GetAnnotations()})[:16])
}

func digest(value any) string {
	encoded, _ := json.Marshal(value) // it holds only strings and bytes
	return fmt.Sprintf("%x", sha256.Sum256(encoded))
}

// An outcome is the result of one reconcile.
type outcome struct {
	// failed asks for another try, and next for a reconcile after that long.
	failed bool
	next   time.Duration
	reads  recipe.Keys
	// secret names the Secret, if there is one to watch, and secretVersion is empty unless that has the managed label.
	secret, secretVersion string
}

// An entry is what the controller remembers of an ExternalSecret.
type entry struct {
	header
	// surplus is true of one that is past the limit.
	surplus bool
	// edited and written are true if it or one of its keys has changed since the last reconcile.
	edited, written bool
	// cached is the version of its Secret in the cache.
	cached       string
	last         outcome
	reconciledAt time.Time
	failures     int
}

func (e *entry) record(o outcome, now time.Time) {
	if e.failures++; o.failed {
		o.next = retry.Policy{First: 2 * time.Second, Max: maxRetry}.Delay(e.failures)
	} else {
		e.failures, e.written = 0, false
	}
	// Until the cache changes, it is taken to agree.
	e.last, e.reconciledAt, e.edited, e.cached = o, now, false, o.secretVersion
}

func (e *entry) due(now time.Time) bool {
	since := now.Sub(e.reconciledAt)
	return e.edited || e.last.next > 0 && since >= e.last.next || e.cached != e.last.secretVersion && since >= cacheLag
}

// A schedule says which ExternalSecrets need a reconcile.
type schedule map[types.UID]*entry

// update takes the caches' contents. The oldest are served, so that a new one displaces none.
func (s schedule) update(wanted, secrets []header) {
	slices.SortFunc(wanted, func(a, b header) int { return cmp.Or(cmp.Compare(a.created, b.created), cmp.Compare(a.uid, b.uid)) })
	versions := map[types.NamespacedName]string{}
	for _, secret := range secrets {
		versions[secret.key] = secret.version
	}
	present := map[types.UID]bool{}
	for i, h := range wanted[:min(len(wanted), 2*maxServed)] {
		e := s[h.uid]
		if e == nil {
			// Nobody knows what was written while no controller ran.
			e = &entry{written: true}
			s[h.uid] = e
		}
		surplus := i >= maxServed
		e.edited = e.edited || e.header != h || e.surplus != surplus
		e.header, e.surplus, present[h.uid] = h, surplus, true
		e.cached = versions[types.NamespacedName{Namespace: h.key.Namespace, Name: e.last.secret}]
	}
	maps.DeleteFunc(s, func(uid types.UID, _ *entry) bool { return !present[uid] })
}

// touch says that keys of the vault have changed.
func (s schedule) touch(keys recipe.Keys) {
	for _, e := range s {
		if e.last.reads&keys != 0 {
			e.edited, e.written = true, true
		}
	}
}

// due puts first those that have waited longest, so that none starves another.
func (s schedule) due(now time.Time) (due []*entry) {
	for _, e := range s {
		if e.due(now) {
			due = append(due, e)
		}
	}
	slices.SortFunc(due, func(a, b *entry) int {
		return cmp.Or(a.reconciledAt.Compare(b.reconciledAt), cmp.Compare(a.created, b.created))
	})
	return due
}
