package ingress

import (
	"fmt"
	"slices"
	"sync"
	"time"
)

// Let's Encrypt gives one domain 50 new certificates a week, and one account 300 orders in three hours.
const (
	certificatesPerWeek = 16
	failuresPerHour     = 16
	week                = 7 * 24 * time.Hour
)

// Budget bounds what one tenant's new names take of the operator's quota at an authority. The zero value is unspent.
type Budget struct {
	mu               sync.Mutex
	issued, failures []time.Time
}

// spent is the error of a budget that has nothing left.
type spent struct{ error }

// spend counts a certificate, which refund turns into a failed order.
func (b *Budget) spend(now time.Time) (refund func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.issued = slices.DeleteFunc(b.issued, func(at time.Time) bool { return now.Sub(at) >= week })
	b.failures = slices.DeleteFunc(b.failures, func(at time.Time) bool { return now.Sub(at) >= time.Hour })
	switch {
	case len(b.issued) >= certificatesPerWeek:
		return nil, spent{fmt.Errorf("one owner gets certificates for %d new names a week: use a name that had one, or wait until %s",
			certificatesPerWeek, b.issued[0].Add(week).UTC().Format(time.RFC3339))}
	case len(b.failures) >= failuresPerHour:
		return nil, spent{fmt.Errorf("%d certificate orders of this owner have failed within an hour: Berth tries again when that hour is over", failuresPerHour)}
	}
	b.issued = append(b.issued, now)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if at := slices.Index(b.issued, now); at >= 0 {
			b.issued, b.failures = slices.Delete(b.issued, at, at+1), append(b.failures, now)
		}
	}, nil
}
