package externalsecrets

import (
	"fmt"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/appliance/internal/externalsecrets/recipe"
)

func named(name, version string, created int) header {
	return header{key: types.NamespacedName{Namespace: "default", Name: name}, uid: types.UID(name), created: int64(created), version: version}
}

func TestSchedule(t *testing.T) {
	now, wanted := time.Now(), []header{named("db", "1", 0)}
	synced := outcome{next: time.Hour, reads: recipe.KeySet("db"), secret: "db", secretVersion: "7"}
	for name, c := range map[string]struct {
		happen func(schedule)
		// after is when it is first due.
		after time.Duration
	}{
		"its own write shows":   {func(s schedule) { s.update(wanted, []header{named("db", "7", 0)}) }, time.Hour},
		"its Secret is edited":  {func(s schedule) { s.update(wanted, []header{named("db", "8", 0)}) }, cacheLag},
		"its Secret is deleted": {func(s schedule) { s.update(wanted, nil) }, cacheLag},
		"it is edited":          {func(s schedule) { s.update([]header{named("db", "2", 0)}, nil) }, 0},
		"its key is written":    {func(s schedule) { s.touch(recipe.KeySet("db")) }, 0},
		"another is written":    {func(s schedule) { s.touch(^recipe.KeySet("db")) }, time.Hour},
		"it fails":              {func(s schedule) { s["db"].record(outcome{failed: true}, now) }, 2 * time.Second},
		"it fails for long": {func(s schedule) {
			for range 100 {
				s["db"].record(outcome{failed: true}, now)
			}
		}, maxRetry},
	} {
		s := schedule{}
		s.update(wanted, nil)
		s.due(now)[0].record(synced, now)
		c.happen(s)
		if early := c.after > 0 && len(s.due(now.Add(c.after-1))) > 0; early || len(s.due(now.Add(c.after))) != 1 {
			t.Errorf("if %s, it is not first due after %s", name, c.after)
		}
	}
}

func TestScheduleServesTheOldest(t *testing.T) {
	var wanted []header
	for i := 3 * maxServed; i > 0; i-- {
		wanted = append(wanted, named(fmt.Sprint(i), "1", i))
	}
	s, now := schedule{}, time.Now()
	s.update(wanted, nil)
	last, next := s[types.UID(fmt.Sprint(maxServed))], s[types.UID(fmt.Sprint(maxServed+1))]
	if len(s) != 2*maxServed || last.surplus || !next.surplus {
		t.Fatalf("%d are remembered, and at the limit are %+v and %+v", len(s), last, next)
	}
	for _, e := range s.due(now) {
		e.record(outcome{}, now)
	}
	s.update(wanted[1:], nil)
	if next.surplus || !next.due(now) || last.due(now) || s["1"] != nil {
		t.Errorf("after the oldest is deleted, at the limit are %+v and %+v", last, next)
	}
}
