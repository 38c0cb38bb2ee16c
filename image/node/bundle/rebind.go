package main

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"path"
	"slices"
)

// pageSize is the largest that either architecture has.
const pageSize = 64 << 10

func pageUp(n uint64) uint64 { return (n + pageSize - 1) &^ (pageSize - 1) }

// rebind has a 64-bit little-endian program take its loader and libraries from dir, and returns the loader's name.
// Nothing in the file moves: the two paths go into a new last segment, whose header takes the place of a note's.
func rebind(program []byte, dir string) (rebound []byte, loader string, err error) {
	var header elf.Header64
	if _, err := binary.Decode(program, binary.LittleEndian, &header); err != nil {
		return nil, "", err
	}
	segments := make([]elf.Prog64, header.Phnum)
	if _, err := binary.Decode(program[header.Phoff:], binary.LittleEndian, segments); err != nil {
		return nil, "", err
	}
	find := func(kind elf.ProgType) int {
		return slices.IndexFunc(segments, func(s elf.Prog64) bool { return elf.ProgType(s.Type) == kind })
	}
	interp, dynamic, note := find(elf.PT_INTERP), find(elf.PT_DYNAMIC), find(elf.PT_NOTE)
	if min(interp, dynamic, note) < 0 {
		return nil, "", errors.New("it is not a dynamically linked program with a note")
	}
	content := func(i int) []byte { return program[segments[i].Off:][:segments[i].Filesz] }
	loader = path.Base(string(bytes.TrimRight(content(interp), "\x00")))
	loaderPath := path.Join(dir, loader) + "\x00"
	paths := loaderPath + dir + "\x00"

	added := elf.Prog64{
		Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R), Align: pageSize,
		Off: pageUp(uint64(len(program))), Filesz: uint64(len(paths)), Memsz: uint64(len(paths)),
	}
	for _, s := range segments {
		added.Vaddr = max(added.Vaddr, pageUp(s.Vaddr+s.Memsz))
	}
	added.Paddr = added.Vaddr
	if err := addRPath(content(dynamic), added.Vaddr+uint64(len(loaderPath))); err != nil {
		return nil, "", err
	}
	s, size := &segments[interp], uint64(len(loaderPath))
	s.Off, s.Vaddr, s.Paddr, s.Filesz, s.Memsz = added.Off, added.Vaddr, added.Paddr, size, size
	segments = append(slices.Delete(segments, note, note+1), added)
	_, err = binary.Encode(program[header.Phoff:], binary.LittleEndian, segments)
	return slices.Concat(program, make([]byte, added.Off-uint64(len(program))), []byte(paths)), loader, err
}

// addRPath names the string at an address in one of the spare entries that the linker leaves in a dynamic section.
// An RPATH, unlike a RUNPATH, holds for the libraries' needs too, and unlike a variable it never reaches a container.
func addRPath(section []byte, address uint64) error {
	entries := make([]elf.Dyn64, len(section)/binary.Size(elf.Dyn64{}))
	if _, err := binary.Decode(section, binary.LittleEndian, entries); err != nil {
		return err
	}
	find := func(tag elf.DynTag) int {
		return slices.IndexFunc(entries, func(e elf.Dyn64) bool { return elf.DynTag(e.Tag) == tag })
	}
	spare, table := find(elf.DT_NULL), find(elf.DT_STRTAB)
	if min(spare, table) < 0 || spare == len(entries)-1 || max(find(elf.DT_RPATH), find(elf.DT_RUNPATH)) >= 0 {
		return errors.New("its dynamic section is full, or has a search path already")
	}
	// The string lies beyond the table that it is counted from, which glibc's loader allows.
	entries[spare] = elf.Dyn64{Tag: int64(elf.DT_RPATH), Val: address - entries[table].Val}
	_, err := binary.Encode(section, binary.LittleEndian, entries)
	return err
}
