package resolver

import (
	"time"

	"github.com/miekg/dns"
	"k8s.io/utils/lru"
)

const (
	maxCached = 1024
	// These bound, in seconds, how long a change of a record, or a new name, goes unnoticed.
	maxTTL         = 300
	maxNegativeTTL = 5
)

// A cache holds answers as upstream gave them, so that a change of the fence applies to them too.
// Each tenant has its own, so none can fill or read another's.
type cache struct{ entries *lru.Cache }

type entry struct {
	answer
	added time.Time
	ttl   uint32
}

func (c cache) get(question dns.Question, now time.Time) (answer, bool) {
	stored, found := c.entries.Get(question)
	if !found {
		return answer{}, false
	}
	e := stored.(entry)
	age := uint32(now.Sub(e.added) / time.Second)
	return e.aged(age), age < e.ttl
}

// add returns the answer in a reply, and keeps it unless it is large.
func (c cache) add(question dns.Question, reply *dns.Msg, now time.Time) answer {
	e := entry{answer: answer{code: reply.Rcode, records: reply.Answer, authoritative: reply.Authoritative}, added: now, ttl: maxNegativeTTL}
	if count := len(reply.Answer); count > 0 && reply.Answer[count-1].Header().Rrtype == question.Qtype {
		e.ttl = maxTTL
	}
	for _, record := range reply.Answer {
		e.ttl = min(e.ttl, record.Header().Ttl)
	}
	if reply.Len() <= dns.DefaultMsgSize {
		c.entries.Add(question, e)
	}
	return e.answer
}

// aged returns a copy with some seconds taken off each record's life.
func (a answer) aged(seconds uint32) answer {
	records := make([]dns.RR, len(a.records))
	for i, record := range a.records {
		records[i] = dns.Copy(record)
		records[i].Header().Ttl -= min(seconds, record.Header().Ttl)
	}
	a.records = records
	return a
}
