// Package running keeps the things that a controller has started, such as servers, by the key of their objects.
package running

import (
	"maps"
	"slices"
	"sync"
)

// Set is safe for concurrent use, and its zero value is empty.
type Set[K comparable, V interface{ Close() }] struct {
	mu    sync.Mutex
	items map[K]V
}

// Add takes a started item. Stop must have been called for any earlier one with its key.
func (s *Set[K, V]) Add(key K, item V) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.items == nil {
		s.items = map[K]V{}
	}
	s.items[key] = item
}

// Get returns the zero value if nothing runs under a key.
func (s *Set[K, V]) Get(key K) V {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.items[key]
}

// List returns the items in no order.
func (s *Set[K, V]) List() []V {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.items))
}

// Stop removes an item, if there is one, and then closes it. The item may use the set while it closes.
func (s *Set[K, V]) Stop(key K) {
	s.mu.Lock()
	item, ok := s.items[key]
	delete(s.items, key)
	s.mu.Unlock()
	if ok {
		item.Close()
	}
}

// Close stops every item. Their controller must have stopped.
func (s *Set[K, V]) Close() {
	for key := range s.items {
		s.Stop(key)
	}
}
